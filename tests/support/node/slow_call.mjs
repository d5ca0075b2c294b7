// A release of the official TypeScript SDK makes calls one after another, and prints a line for each thing that it sees:
// node slow_call.mjs PACKAGE URL CALLS, where each call is [params, options]
const [sdk, url, calls] = process.argv.slice(2);
const { Client } = await import(`${sdk}/client/index.js`);
const { StreamableHTTPClientTransport } = await import(`${sdk}/client/streamableHttp.js`);
const print = (seen) => console.log(JSON.stringify(seen));

const client = new Client({ name: "test", version: "1" });
client.onerror = (error) => print({ trouble: error.message });
await client.connect(new StreamableHTTPClientTransport(new URL(url)));
for (const [params, options] of JSON.parse(calls)) {
  await client.callTool(params, undefined, { onprogress: (progress) => print({ progress }), ...options }).then(
    (result) => print({ result }),
    (error) => print({ error: error.message }),
  );
}
await client.close();
process.exit();
