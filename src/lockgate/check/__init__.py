"""Finding faults in a server before its users do. No tool is called unless it is asked for."""
