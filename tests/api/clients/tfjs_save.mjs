// Train a model in tfjs, deploy it with model.save(url), and print the predictions and loss that tfjs computes.
import { readFileSync } from "node:fs";
import * as tf from "@tensorflow/tfjs";

const clientInput = JSON.parse(readFileSync(0, "utf8"));
const x = tf.tensor(clientInput.inputs);
const y = tf.tensor(clientInput.targets);
const model = tf.sequential({
  layers: [
    tf.layers.dense({ units: 6, activation: "hardSigmoid", inputShape: [4] }),
    tf.layers.dense({ units: 3, activation: "softmax" }),
  ],
});
model.compile({ loss: "categoricalCrossentropy", optimizer: "adam" });
await model.fit(x, y, { verbose: 0 });
await model.save(process.argv[2], { includeOptimizer: true });
console.log(JSON.stringify({ predictions: model.predict(x).arraySync(), loss: model.evaluate(x, y).arraySync() }));
