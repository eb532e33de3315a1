// Runs ONNX files in the onnxruntime-web of the project whose folder is the first argument.
// A request and its reply are a line of JSON each. Tensors travel in files.
import fs from "node:fs";
import { createRequire } from "node:module";
import path from "node:path";
import readline from "node:readline";

const ort = createRequire(path.resolve(process.argv[2], "index.js"))("onnxruntime-web");
ort.env.wasm.numThreads = 1; // As on a page that is not cross-origin isolated.
ort.env.logLevel = "fatal";

const ARRAYS = {
  float32: Float32Array, float64: Float64Array, float16: Uint16Array, bool: Uint8Array,
  int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
  uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
};
const sessions = new Map();

function tensor({ file, type, dims }) {
  if (!ARRAYS[type]) throw new Error(`onnxruntime-web takes no tensor of type ${type}`);
  return new ort.Tensor(type, new ARRAYS[type](new Uint8Array(fs.readFileSync(file)).buffer), dims);
}

async function answer({ id, model, weights, level, feeds, prefix, release = [] }) {
  for (const old of release) {
    await sessions.get(old)?.release();
    sessions.delete(old);
  }
  if (model) {
    const externalData = weights.map(([name, file]) => ({ path: name, data: fs.readFileSync(file) }));
    const options = { executionProviders: ["wasm"], graphOptimizationLevel: level, logSeverityLevel: 4 };
    sessions.set(id, await ort.InferenceSession.create(fs.readFileSync(model), { ...options, externalData }));
  }
  if (!feeds) return { version: ort.env.versions.web, node: process.versions.node };
  const session = sessions.get(id);
  const got = await session.run(Object.fromEntries(feeds.map((x) => [x.name, tensor(x)])));
  const outputs = session.outputNames.map((name, at) => {
    const { type, dims, data } = got[name];
    fs.writeFileSync(prefix + at, new Uint8Array(data.buffer, data.byteOffset, data.byteLength));
    return { file: prefix + at, type, dims };
  });
  return { outputs };
}

for await (const line of readline.createInterface({ input: process.stdin })) {
  const reply = await answer(JSON.parse(line)).catch((error) => ({
    error: String(error?.message ?? error),
    // After a trap or an abort, no session of this instance can be trusted.
    fatal: error instanceof WebAssembly.RuntimeError || /Aborted\(/.test(error?.message),
  }));
  process.stdout.write(`\nreply ${JSON.stringify(reply)}\n`);
}
