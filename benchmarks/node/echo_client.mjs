// The lightest client of the echo server: plain JSON-RPC on its stdio, with no checks.
import { spawn } from "node:child_process";
import { createInterface } from "node:readline";

export async function connect([command, ...args]) {
  const server = spawn(command, args, { stdio: ["pipe", "pipe", "inherit"] });
  const waiting = new Map();
  let lastId = 0;
  createInterface(server.stdout).on("line", (line) => {
    const { id, result } = JSON.parse(line);
    waiting.get(id)(result);
    waiting.delete(id);
  });
  const request = (method, params) =>
    new Promise((resolve) => {
      waiting.set(++lastId, resolve);
      server.stdin.write(`${JSON.stringify({ jsonrpc: "2.0", id: lastId, method, params })}\n`);
    });
  await request("initialize", { protocolVersion: "2025-11-25", capabilities: {} });
  return (text) => request("tools/call", { name: "echo", arguments: { text } });
}
