// node bullmq_caller.mjs REDIS_PORT
// Each line on stdin asks for a load, and is answered with a line that has each call's seconds and those of the whole.
import { createInterface } from "node:readline";
import { Queue, QueueEvents } from "bullmq";

const connection = { host: "127.0.0.1", port: Number(process.argv[2]) };
const queue = new Queue("echo", { connection });
const events = new QueueEvents("echo", { connection, lastEventId: "0" });
const waiting = new Map();
let count = 0;

// One listener for all results is lighter than `job.waitUntilFinished`, which also asks Redis about each job.
events.on("completed", ({ jobId, returnvalue }) => {
  waiting.get(jobId)(returnvalue);
  waiting.delete(jobId);
});

async function timeCall() {
  const [jobId, text, started] = [`call-${++count}`, `hello ${count}`, performance.now()];
  const ended = new Promise((resolve) => waiting.set(jobId, resolve));
  await queue.add("echo", text, { jobId });
  const reply = (await ended).content[0].text;
  if (reply !== text) throw new Error(`sent ${text}, got ${reply}`);
  return (performance.now() - started) / 1000;
}

for await (const line of createInterface(process.stdin)) {
  const { inFlight, seconds = Infinity, calls = Infinity } = JSON.parse(line);
  const [latencies, started] = [[], performance.now()];
  const elapsed = () => (performance.now() - started) / 1000;
  const keepCalling = async () => {
    while (elapsed() < seconds && latencies.length < calls) latencies.push(await timeCall());
  };
  await Promise.all(Array.from({ length: inFlight }, keepCalling));
  console.log(JSON.stringify([latencies, elapsed()]));
}
