// The official TypeScript SDK's client, which signs in wherever the server's 401 leads: node signing_in.mjs URL TOOL
import { UnauthorizedError } from "@modelcontextprotocol/sdk/client/auth.js";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";

const [url, name] = process.argv.slice(2);
const redirectUrl = "http://127.0.0.1/callback"; // it is never visited
const kept = {};
const authProvider = {
  redirectUrl,
  clientMetadata: { redirect_uris: [redirectUrl], token_endpoint_auth_method: "none" },
  state: () => "state",
  clientInformation: () => kept.client,
  saveClientInformation: (client) => Object.assign(kept, { client }),
  tokens: () => kept.tokens,
  saveTokens: (tokens) => Object.assign(kept, { tokens }),
  codeVerifier: () => kept.verifier,
  saveCodeVerifier: (verifier) => Object.assign(kept, { verifier }),
  async redirectToAuthorization(page) {
    const response = await fetch(page, { redirect: "manual" });
    kept.code = new URL(response.headers.get("location")).searchParams.get("code");
  },
};

const newTransport = () => new StreamableHTTPClientTransport(new URL(url), { authProvider });
const refused = newTransport();
try {
  await new Client({ name: "test", version: "1" }).connect(refused);
} catch (error) {
  if (!(error instanceof UnauthorizedError)) throw error;
  await refused.finishAuth(kept.code);
}
const client = new Client({ name: "test", version: "1" });
await client.connect(newTransport());
console.log(JSON.stringify(await client.callTool({ name, arguments: { from: "typescript" } })));
await client.close();
