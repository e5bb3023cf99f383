// node explain.js MODEL TEXT
// Reads WHYSERVE_SERVER, and for a server with TLS and tokens WHYSERVE_CA_CERT and WHYSERVE_TOKEN.
import { readFileSync } from "node:fs";
import { isIP } from "node:net";
import { checkServerIdentity } from "node:tls";
import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const [name, text] = process.argv.slice(2);
if (!text) {
  console.error("Usage: node explain.js MODEL TEXT");
  process.exit(2);
}
const { WHYSERVE_SERVER = "127.0.0.1:8600", WHYSERVE_CA_CERT, WHYSERVE_TOKEN } = process.env;
if (WHYSERVE_TOKEN && !WHYSERVE_CA_CERT) {
  console.error("A token is sent only over TLS: set WHYSERVE_CA_CERT.");
  process.exit(2);
}

const definition = protoLoader.loadSync("whyserve/v1/explainer.proto", {
  includeDirs: [fileURLToPath(new URL("../../proto", import.meta.url))],
  defaults: true,
  enums: String,
  longs: String,
});
const { ExplainerService } = grpc.loadPackageDefinition(definition).whyserve.v1;
const host = WHYSERVE_SERVER.replace(/:\d+$/, "").replace(/^\[|\]$/g, "");
const credentials = WHYSERVE_CA_CERT
  ? grpc.credentials.createSsl(readFileSync(WHYSERVE_CA_CERT), null, null, {
      checkServerIdentity: (_, certificate) => checkServerIdentity(host, certificate),
    })
  : grpc.credentials.createInsecure();
const client = new ExplainerService(WHYSERVE_SERVER, credentials, {
  // Node refuses an IP address as the TLS server name. The certificate is still checked against `host`.
  ...(isIP(host) && { "grpc.ssl_target_name_override": "whyserve" }),
  "grpc.max_receive_message_length": -1,
  "grpc.service_config": JSON.stringify({ loadBalancingConfig: [{ round_robin: {} }] }),
});
const metadata = new grpc.Metadata();
if (WHYSERVE_TOKEN) metadata.set("authorization", `Bearer ${WHYSERVE_TOKEN}`);

client.explainText({ model: { name }, text }, metadata, { deadline: Date.now() + 30_000 }, (error, response) => {
  client.close();
  if (error) {
    console.error(`${grpc.status[error.code]}: ${JSON.stringify(error.details)}`);
    process.exitCode = 1;
    return;
  }
  // Offsets count code points, while a JavaScript string is indexed in UTF-16 units.
  const codePoints = Array.from(text);
  const ngrams = response.ngrams
    .filter((ngram) => !ngram.padding)
    .map(({ start, end, relevance }) => ({ text: codePoints.slice(start, end).join(""), relevance }));
  console.log(JSON.stringify({ version: response.model.version, label: response.prediction.label, ngrams }, null, 2));
});
