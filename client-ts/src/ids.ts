function hex(bytes: Uint8Array): string {
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

export async function sha256(text: string): Promise<string> {
  return hex(new Uint8Array(await crypto.subtle.digest("SHA-256", new TextEncoder().encode(text))));
}

/** The id that the gateway gives to the call that a request makes, as `call_id_for` in toolq_core/api.py. */
export async function callIdFor(requestId: string, tool: string): Promise<string> {
  return (await sha256(`${requestId}\0${tool}`)).replace(/(.{8})(.{4}).(.{3}).(.{3})(.{12}).*/, "$1-$2-4$3-a$4-$5");
}
