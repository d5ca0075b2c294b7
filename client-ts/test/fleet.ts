/** The fleet that tests/client/test_typescript.py starts, whose servers are tests/support/servers/puppet.py. */

import assert from "node:assert/strict";
import { type ChildProcess, spawn } from "node:child_process";
import { once } from "node:events";
import { readFileSync, writeFileSync } from "node:fs";
import { type AddressInfo, connect, createServer, type Socket } from "node:net";
import type { TestContext } from "node:test";
import { setTimeout } from "node:timers/promises";
import { ToolqError } from "toolq-client";

export function setting(name: string): string {
  return process.env[name] ?? assert.fail("These tests need a fleet. Run `pytest tests/client/test_typescript.py`.");
}

export const GATEWAY_PORT = Number(new URL(setting("TOOLQ_URL")).port);

export function newTag(): string {
  return crypto.randomUUID();
}

export async function until(condition: () => unknown): Promise<void> {
  const deadline = Date.now() + Number(setting("PATIENCE")) * 1000;
  while (!(await condition())) {
    assert.ok(Date.now() < deadline, `It never happened: ${condition}`);
    await setTimeout(20);
  }
}

/** How often a call with this `tag` among its arguments has reached a server. */
export function runs(tag: string): number {
  const lines = readFileSync(`${setting("FLEET_FOLDER")}/journal.jsonl`, "utf8").split("\n");
  return lines.filter((line) => line.includes('"tools/call"') && line.includes(`"tag": "${tag}"`)).length;
}

/** Lets the `wait` tools with this tag answer. */
export function release(tag: string): void {
  writeFileSync(`${setting("FLEET_FOLDER")}/release-${tag}`, "");
}

export async function errorOf(promise: Promise<unknown>): Promise<ToolqError> {
  const error = await promise.catch((thrown) => thrown);
  assert.ok(error instanceof ToolqError, `This isn't a ToolqError: ${error}`);
  return error;
}

export function start(test: TestContext, program: string, ...args: string[]): ChildProcess & { output: string } {
  const child = Object.assign(spawn(program, args, { stdio: ["ignore", "pipe", "pipe"] }), { output: "" });
  for (const stream of [child.stdout, child.stderr]) stream.on("data", (data) => (child.output += data));
  test.after(() => child.kill("SIGKILL"));
  return child;
}

export async function kill(child: ChildProcess): Promise<void> {
  child.kill("SIGKILL");
  await once(child, "close");
}

async function freePort(): Promise<number> {
  const probe = createServer();
  await once(probe.listen(0, "127.0.0.1"), "listening");
  const { port } = probe.address() as AddressInfo;
  await once(probe.close(), "close");
  return port;
}

export async function startGateway(test: TestContext, { port = 0, redis = "" } = {}) {
  port ||= await freePort();
  const flags = ["--port", `${port}`, "--redis", redis || setting("TOOLQ_REDIS_URL")];
  const child = start(test, setting("TOOLQ_PROGRAM"), "gateway", `${setting("FLEET_FOLDER")}/toolq.json`, ...flags);
  await until(() => child.output.includes("The gateway is at") || assert.equal(child.exitCode, null, child.output));
  return Object.assign(child, { port });
}

/** A proxy in front of a port on this machine, such as a balancer, whose connections a test can break. */
export async function startRelay(test: TestContext, target = GATEWAY_PORT) {
  const sockets = new Set<Socket>();
  const server = createServer((client) => {
    const upstream = connect(relay.target, "127.0.0.1");
    sockets.add(client);
    relay.mostConnections = Math.max(relay.mostConnections, sockets.size);
    const cut = () => {
      sockets.delete(client);
      client.destroy();
      upstream.destroy();
    };
    for (const socket of [client, upstream]) socket.on("error", cut).on("close", cut);
    client.pipe(upstream);
    upstream.on("data", (data) => (relay.passes(data.toString()) ? client.write(data) : cut()));
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  const { port } = server.address() as AddressInfo;
  const relay = {
    port,
    url: `http://127.0.0.1:${port}`,
    target,
    mostConnections: 0,
    /** Sees each piece of a reply. If it gives false, the piece is lost with its connection. */
    passes: (_reply: string): boolean => true,
    close(): void {
      server.close();
      for (const socket of sockets) socket.destroy();
    },
    reopen: () => once(server.listen(port, "127.0.0.1"), "listening"),
  };
  test.after(relay.close);
  return relay;
}
