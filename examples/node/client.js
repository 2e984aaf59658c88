// Calls each method of an eigenfold server, knowing nothing but the proto.
//
//   npm install
//   node client.js [ADDRESS]
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";

import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const proto = fileURLToPath(new URL("../../proto/eigenfold/v1/embedder.proto", import.meta.url));
const { Embedder } = grpc.loadPackageDefinition(protoLoader.loadSync(proto, { defaults: true })).eigenfold.v1;

const client = new Embedder(process.argv[2] ?? "127.0.0.1:50051", grpc.credentials.createInsecure());
const call = (method, request) => promisify(client[method]).call(client, request);
const show = (label, value) => console.log(label, JSON.stringify(value));

// Typed arrays use the machine's byte order, which is little-endian on x86 and ARM.
function pack(rows) {
  return { values: Buffer.from(Float32Array.from(rows.flat()).buffer), width: rows[0].length };
}

function unpack({ coordinates, nComponents, novelty, status }) {
  return [...status].map((code, row) => ({
    ok: code === 0,
    coordinates: Array.from({ length: nComponents }, (_, i) => coordinates.readFloatLE(4 * (row * nComponents + i))),
    novelty: novelty.readFloatLE(4 * row),
  }));
}

const { version, nFeatures } = await call("GetModel", {});
show("GetModel", { version, nFeatures });

const points = [1, 2, NaN].map((value) => Array(nFeatures).fill(value));
show("Project", await call("Project", { point: points[0] }));

const batch = await call("ProjectBatch", { rows: pack(points), version });
show("ProjectBatch", unpack(batch.projection));

const stream = client.ProjectStream();
points.forEach((point, i) => stream.write({ id: `point-${i}`, rows: pack([point]) }));
stream.end();
const answers = {};
for await (const { id, projection, refusal } of stream) {
  answers[id] = refusal ?? unpack(projection)[0];
}
show("ProjectStream", answers);

client.close();
