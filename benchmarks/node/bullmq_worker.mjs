// node bullmq_worker.mjs REDIS_PORT CONCURRENCY SERVER_COMMAND...
import { Worker } from "bullmq";
import { connect } from "./echo_client.mjs";

const [port, concurrency, ...server] = process.argv.slice(2);
const echo = await connect(server);
const connection = { host: "127.0.0.1", port: Number(port) };
new Worker("echo", (job) => echo(job.data), { connection, concurrency: Number(concurrency) });
