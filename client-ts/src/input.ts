/** Checks what a caller gives, where the gateway would get something else or couldn't say whose fault it is. */

import { refusal } from "./errors.js";

const LONGEST_NAME = 200;

export function isName(name: unknown): name is string {
  return typeof name === "string" && name.length <= LONGEST_NAME && /^(?: |[^\p{C}\p{Z}])+$/u.test(name);
}

export function checkedName(what: string, name: unknown): string {
  // A URL can't have `.` or `..` as a part of its path, even if it is escaped.
  if (isName(name) && !/^\.\.?$/.test(name)) return name;
  const rule = `printable text of 1 to ${LONGEST_NAME} characters, and not "." or ".."`;
  throw refusal("invalid_arguments", `The ${what} must be ${rule}.`);
}

/** A null is refused, since one from a database would silently make the call for nobody, or for the client's user. */
export function checkedUser(user: unknown): string {
  if (isName(user)) return user;
  throw refusal("invalid_arguments", `The user must be printable text of 1 to ${LONGEST_NAME} characters.`);
}

/** `JSON.stringify` alone would silently turn NaN into null, and a Map into an empty object. */
export function asJson(given: unknown): string {
  try {
    return JSON.stringify(given, (name, value) => {
      const isLost = typeof value === "number" ? !Number.isFinite(value) : value instanceof Map || value instanceof Set;
      if (isLost) throw new TypeError(`\`${name}\` is ${value}`);
      return value;
    });
  } catch (error) {
    throw refusal("invalid_arguments", `This can't be sent as JSON: ${(error as Error).message}.`);
  }
}
