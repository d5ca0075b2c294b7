// node restate_service.mjs PORT SERVER_COMMAND...
import { createServer } from "node:http2";
import { createEndpointHandler, service } from "@restatedev/restate-sdk";
import { connect } from "./echo_client.mjs";

const [port, ...server] = process.argv.slice(2);
const echo = await connect(server);
// The handler's own result is stored, so a step around its one call would only add an entry to the log.
const tools = service({ name: "tools", handlers: { echo: (_context, text) => echo(text) } });
createServer(createEndpointHandler({ services: [tools] })).listen(Number(port), "127.0.0.1");
