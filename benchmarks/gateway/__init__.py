"""What a call costs through Lockgate, beside its peers. Run `python -m benchmarks.gateway`."""
