// Usage: node post_file.mjs (URL FILE CONTENT_TYPE)... Prints each response on a line.

import { readFileSync } from "node:fs";

for (let index = 2; index < process.argv.length; index += 3) {
  const [url, file, contentType] = process.argv.slice(index);
  const options = { method: "POST", body: readFileSync(file), headers: { "Content-Type": contentType } };
  console.log(await (await fetch(url, options)).text());
}
