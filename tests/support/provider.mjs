// npm's oidc-provider on loopback, with a one-field login page. provider.py runs it.
import { generateKeyPairSync, randomUUID } from "node:crypto";
import { createServer } from "node:http";
import { createRequire } from "node:module";
import { json, text } from "node:stream/consumers";
import { pathToFileURL } from "node:url";

const require = createRequire(new URL("../node/package.json", import.meta.url));
const { Provider } = await import(pathToFileURL(require.resolve("oidc-provider")));

const { port, clients, groups, scopes, seconds, opaque } = JSON.parse(process.argv[2]);
const { privateKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });
const events = [];

const resourceServer = (audience, format = opaque ? "opaque" : "jwt") => ({
  audience,
  scope: scopes.join(" "),
  accessTokenFormat: format,
  jwt: { sign: { alg: "RS256" } },
});

const provider = new Provider(`http://127.0.0.1:${port}`, {
  clients,
  jwks: { keys: [{ ...privateKey.export({ format: "jwk" }), kid: randomUUID() }] },
  cookies: { keys: [randomUUID()] },
  scopes: ["openid", "offline_access", ...scopes],
  claims: { openid: ["sub", "groups"], profile: ["name"], email: ["email"], groups: ["groups"] },
  findAccount: (_, sub) => ({
    accountId: sub,
    claims: () => ({ sub, name: sub, email: `${sub}@example.com`, groups: groups[sub] ?? [] }),
  }),
  extraTokenClaims: (_, token) => ({ groups: groups[token.accountId] ?? [] }),
  issueRefreshToken: (_, client) => client.grantTypeAllowed("refresh_token"),
  rotateRefreshToken: true,
  ttl: { AccessToken: seconds, ClientCredentials: seconds },
  features: {
    devInteractions: { enabled: false },
    clientCredentials: { enabled: true },
    introspection: { enabled: true, allowedPolicy: () => true },
    registration: { enabled: true },
    revocation: { enabled: true },
    resourceIndicators: {
      enabled: true,
      useGrantedResource: () => true,
      getResourceServerInfo: (_, resource) => resourceServer(resource),
    },
  },
});
provider.on("grant.success", (context) => events.push(context.oidc.params.grant_type));
provider.on("grant.revoked", () => events.push("revoked"));

async function interact(request, response) {
  const { prompt, params, session } = await provider.interactionDetails(request, response);
  if (prompt.name === "login" && request.method === "GET") {
    response.setHeader("Content-Type", "text/html");
    return response.end('<form method="post"><input name="user"><button>Sign in</button></form>');
  }
  if (prompt.name === "login") {
    const accountId = new URLSearchParams(await text(request)).get("user");
    return provider.interactionFinished(request, response, { login: { accountId } });
  }
  const grant = new provider.Grant({ accountId: session.accountId, clientId: params.client_id });
  grant.addOIDCScope(params.scope ?? "");
  if (params.resource) grant.addResourceScope(params.resource, params.scope ?? "");
  return provider.interactionFinished(request, response, {
    consent: { grantId: await grant.save() },
  });
}

async function mint(wish) {
  if (wish.groups) groups[wish.user] = wish.groups;
  const client = await provider.Client.find(clients[0].client_id);
  const grant = new provider.Grant({ accountId: wish.user, clientId: client.clientId });
  grant.addResourceScope(wish.resource, wish.scope);
  const token = new provider.AccessToken({
    accountId: wish.user,
    client,
    grantId: await grant.save(),
    scope: wish.scope,
    expiresIn: wish.seconds,
  });
  const format = wish.opaque ? "opaque" : "jwt";
  token.resourceServer = new provider.ResourceServer(wish.resource, resourceServer(wish.resource, format));
  return token.save();
}

const serve = provider.callback();
createServer(async (request, response) => {
  try {
    if (request.url.startsWith("/interaction/")) await interact(request, response);
    else if (request.url === "/test/token") response.end(JSON.stringify(await mint(await json(request))));
    else if (request.url === "/test/events") response.end(JSON.stringify(events));
    else await serve(request, response);
  } catch (error) {
    response.writeHead(500).end(String(error.stack));
  }
}).listen(port, "127.0.0.1");
