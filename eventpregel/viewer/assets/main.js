// Starts the page on the documents inside the file.

function bytesOf(base64) {
  if (Uint8Array.fromBase64) return Uint8Array.fromBase64(base64);
  const binary = atob(base64);
  const bytes = new Uint8Array(binary.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = binary.charCodeAt(at);
  return bytes;
}

async function readFile() {
  const packed = new Response(bytesOf(byId("data").textContent)).body;
  const documents = await new Response(packed.pipeThrough(new DecompressionStream("gzip"))).json();
  return new FileSource(documents);
}

start(readFile());
