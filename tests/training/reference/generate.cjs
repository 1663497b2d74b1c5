// The tfjs part of generate.py. It reads jobs as JSON from standard input, and writes their results to standard output.
const fs = require("fs");
const path = require("path");
const tf = require("@tensorflow/tfjs");

const toCamelCase = (name) => name.replace(/_([a-z])/g, (_, letter) => letter.toUpperCase());

function buildModel(activation) {
  const createDense = (options) => tf.layers.dense({ ...options, kernelInitializer: tf.initializers.glorotUniform({ seed: 1 }) });
  return tf.sequential({
    layers: [createDense({ units: 5, activation: "tanh", inputShape: [4] }), createDense({ units: 3, activation })],
  });
}

function saveModel(model, name) {
  const directory = path.join(process.argv[2], name);
  const writeArtifacts = async ({ modelTopology, trainingConfig, weightSpecs, weightData }) => {
    const weightsManifest = [{ paths: ["weights.bin"], weights: weightSpecs }];
    fs.mkdirSync(directory, { recursive: true });
    fs.writeFileSync(path.join(directory, "model.json"), JSON.stringify({ modelTopology, trainingConfig, weightsManifest }));
    fs.writeFileSync(path.join(directory, "weights.bin"), Buffer.from(weightData));
  };
  return model.save(tf.io.withSaveHandler(writeArtifacts), { includeOptimizer: true });
}

async function runJob(name, job) {
  const model = buildModel(job.activation);
  const x = tf.tensor(job.x);
  const y = tf.tensor(job.y);
  const overrides = Object.entries(job.callOptions ?? {}).map(([key, value]) => [toCamelCase(key), value]);
  const options = { batchSize: 5, shuffle: false, verbose: 0, ...Object.fromEntries(overrides) };
  if (job.resumedOptimizer) {
    const optimizer = tf.train[job.resumedOptimizer.class_name](...job.resumedOptimizer.config.arguments);
    model.compile({ optimizer, loss: "meanSquaredError" });
    await model.fit(x, y, options);
    await saveModel(model, name);
  } else {
    await saveModel(model, `tfjs-${job.activation}`);
    model.compile({ ...job.compileSettings, loss: toCamelCase(job.compileSettings.loss) });
  }
  const record = {};
  if (job.shouldEvaluate) {
    const values = [model.evaluate(x, y, options)].flat();
    record.results = Object.fromEntries(model.metricsNames.map((key, index) => [key, values[index].arraySync()]));
  }
  record.history = (await model.fit(x, y, options)).history;
  record.predictions = model.predict(x.slice(0, 3)).arraySync();
  return record;
}

(async () => {
  const records = {};
  for (const [name, job] of Object.entries(JSON.parse(fs.readFileSync(0, "utf8")))) records[name] = await runJob(name, job);
  console.log(JSON.stringify(records));
})();
