/** The address of `/fleet/PATH`, under Flower's prefix. Fetching refuses one that has the page's `USER:PASSWORD@`. */
export function endpoint(path) {
  const url = new URL(`../${path}`, import.meta.url);
  url.username = url.password = "";
  return url;
}
