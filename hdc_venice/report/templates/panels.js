// Draws a sample's masks as SVG over its image. samples.py describes the data.
const store = JSON.parse(document.getElementById("store").textContent);

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function createSvgElement(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

// Decodes the `counts` of a COCO RLE to one byte per pixel, in column-major order.
function decodeMask(counts, { width, height }) {
  const pixels = new Uint8Array(width * height);
  const runLengths = [];
  let start = 0;
  for (let position = 0; position < counts.length; ) {
    // Each character has 5 bits of a signed integer, and a sixth that says whether more follow.
    let length = 0;
    let shift = 0;
    let code;
    do {
      code = counts.charCodeAt(position++) - 48;
      length |= (code & 0x1f) << shift;
      shift += 5;
    } while (code & 0x20);
    if (code & 0x10) length |= -1 << shift;
    if (runLengths.length > 2) length += runLengths.at(-2);
    pixels.fill(runLengths.length % 2, start, start + length);
    runLengths.push(length);
    start += length;
  }
  return pixels;
}

// Returns the vertical runs of the pixels at which `isSet(x, y)` holds.
function findRuns(width, height, isSet) {
  const runs = [];
  for (let x = 0; x < width; x++) {
    for (let y = 0; y < height; y++) {
      const top = y;
      while (y < height && isSet(x, y)) y++;
      if (y > top) runs.push({ x, top, bottom: y });
    }
  }
  return runs;
}

function createRegion(runs, attributes) {
  const d = runs.map(({ x, top, bottom }) => `M${x} ${top}h1V${bottom}h-1z`).join("");
  return createSvgElement("path", { d, "shape-rendering": "crispEdges", ...attributes });
}

function createOutline(pixels, { width, height }, color) {
  const isSet = (x, y) => x >= 0 && x < width && pixels[x * height + y] === 1;
  const runs = findRuns(width, height, isSet);
  const verticalEdges = findRuns(width + 1, height, (x, y) => isSet(x - 1, y) !== isSet(x, y));
  let d = runs.map(({ x, top, bottom }) => `M${x} ${top}h1M${x} ${bottom}h1`).join("");
  d += verticalEdges.map(({ x, top, bottom }) => `M${x} ${top}V${bottom}`).join("");
  const [first] = runs;
  const isNearFirst = ({ x, top, bottom }) =>
    Math.max(x - first.x, first.top - top, bottom - first.top) <= store.tinyMaskSize;
  if (first && runs.every(isNearFirst)) {
    const radius = store.ringRadius;
    d += `M${first.x - radius} ${first.top}a${radius} ${radius} 0 1 1 0 .01`;
  }
  return createSvgElement("path", { d, class: "outline", stroke: `rgb(${color})` });
}

function createImagePanel(sample, alt) {
  const { uri, width, height } = store.images[sample.image];
  const style = `aspect-ratio: ${width} / ${height}`;
  return createElement("div", { className: "panel" }, createElement("img", { src: uri, alt, style }));
}

function createMaskPanel(sample, alt, maskIndices, colors) {
  const image = store.images[sample.image];
  const { width, height } = image;
  const masks = maskIndices.map((index) => decodeMask(store.masks[index], image));
  const covered = new Uint8Array(width * height);
  for (const mask of masks) {
    for (let index = 0; index < mask.length; index++) covered[index] |= mask[index];
  }
  const viewBox = `0 0 ${width} ${height}`;
  const svg = createSvgElement("svg", { viewBox, preserveAspectRatio: "xMinYMin" });
  const background = findRuns(width, height, (x, y) => !covered[x * height + y]);
  svg.append(createRegion(background, { class: "background", "fill-opacity": 0.4 }));
  if (sample.ignored !== null) {
    const ignored = decodeMask(store.masks[sample.ignored], image);
    const runs = findRuns(width, height, (x, y) => ignored[x * height + y]);
    svg.append(createRegion(runs, { fill: "url(#hatch)" }));
  }
  for (const [index, mask] of masks.entries()) {
    svg.append(createOutline(mask, image, colors[index % colors.length]));
  }
  const panel = createImagePanel(sample, alt);
  panel.append(svg);
  return panel;
}

function createGroundTruthPanel(sample) {
  return createMaskPanel(sample, "The ground truth", sample.targets, store.gtColors);
}

function createPredictionPanel(sample, column) {
  const { mask } = sample.predictions[column];
  return createMaskPanel(sample, "The prediction", mask === null ? [] : [mask], store.predictionColors);
}
