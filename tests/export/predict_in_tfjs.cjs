// For each directory listed on stdin, load model.json in tfjs, predict on inputs.json, and write outputs.json.
const fs = require('node:fs');
const path = require('node:path');
const tf = require('@tensorflow/tfjs');

async function computeOutputs(directory) {
  const readFile = (name) => fs.readFileSync(path.join(directory, name));
  const modelJson = JSON.parse(readFile('model.json'));
  const loadArtifacts = () =>
    tf.io.getModelArtifactsForJSON(modelJson, async ([{ weights, paths }]) => [
      weights,
      new Uint8Array(Buffer.concat(paths.map(readFile))).buffer,
    ]);
  const model = await tf.loadLayersModel({ load: loadArtifacts });
  const inputValues = JSON.parse(readFile('inputs.json'));
  const inputs = inputValues.map((value, index) => tf.tensor(value, undefined, model.inputs[index].dtype));
  const outputs = [model.predict(inputs, { batchSize: inputs[0].shape[0] })].flat();
  return { outputs: outputs.map((output) => output.arraySync()) };
}

async function main() {
  console.warn = () => {};
  await tf.setBackend('cpu');
  for (const directory of fs.readFileSync(0, 'utf8').split('\n').filter(Boolean)) {
    const result = await computeOutputs(directory).catch((error) => ({ error: String(error) }));
    fs.writeFileSync(path.join(directory, 'outputs.json'), JSON.stringify(result));
  }
}

main();
