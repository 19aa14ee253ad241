// The browser demo. The server keeps no state, so each request has the image and the expression.
const MAX_SLUG_LENGTH = 36; // In characters. Two slugs of 3-byte characters fit in a file name.
const getElement = id => document.getElementById(id);

let upload = null; // A promise of { file, previewUri }.
// The prediction that is shown: { fields, original, selection, response }, where `original` and
// `response` are the `DemoResponse` (see demo_response.py) without and with `selection`.
let result = null;
let pendingTask = new AbortController();

async function fetchResponse(path, options) {
  const response = await fetch(path, options).catch(() => {
    throw Error("The server does not respond. Is it still running?");
  });
  if (response.ok) return response;
  const content = await response.json().catch(() => ({}));
  throw Error(typeof content.detail === "string" ? content.detail : `The server failed with status ${response.status}.`);
}

function postForm(path, fields, signal) {
  const body = new FormData();
  for (const [name, value] of Object.entries(fields)) {
    if (value !== null) body.append(name, value);
  }
  return fetchResponse(path, { method: "POST", body, signal });
}

const postForJson = async (path, fields, signal) => (await postForm(path, fields, signal)).json();

// Show `waitingText` or, if it is empty, the text of the result. Scrolls both into view.
function showStatus(waitingText, errorText = "") {
  getElement("status").textContent = waitingText || (result?.response.lines.join(" ") ?? "");
  getElement("error").textContent = errorText;
  getElement("progress").hidden = !waitingText;
  getElement("stage").classList.toggle("busy", Boolean(waitingText));
  for (const button of document.querySelectorAll("#downloads button")) button.disabled = Boolean(waitingText);
  scrollToStage();
}

function scrollToStage() {
  for (const id of ["stage", "status", "error"]) getElement(id).scrollIntoView({ block: "nearest" });
}

// Run `task` in place of the pending one, which is aborted so that the server skips it.
async function runTask(waitingText, task) {
  pendingTask.abort();
  pendingTask = new AbortController();
  const { signal } = pendingTask;
  showStatus(waitingText);
  let errorText = "";
  try {
    await task(signal);
  } catch (error) {
    errorText = error.message;
  }
  if (!signal.aborted) showStatus("", errorText);
}

function showImage(uri, caption = "") {
  getElement("overlay").src = uri;
  getElement("caption").textContent = caption;
  getElement("figure").hidden = false;
}

function showResult(newResult) {
  result = newResult;
  getElement("actions").hidden = !result;
  getElement("overlay").classList.toggle("selectable", Boolean(result));
  if (!result) {
    getElement("figure").hidden = true;
    showTiles("objects", []);
    showTiles("candidates", []);
    return;
  }
  const { fields, original, selection, response } = result;
  showImage(response.overlay, `“${fields.sentence}”: ${response.summary}`);
  getElement("reset").hidden = response === original;
  getElement("before-venice").hidden = !original.alternatives.venice_switched || Boolean(selection.before_venice);
  for (const tile of document.querySelectorAll(".tiles button")) {
    tile.ariaPressed = tile.value === JSON.stringify(selection);
  }
}

function showTiles(sectionId, tiles) {
  const buttons = tiles.map(({ overlay, caption, selection }) => {
    const button = document.createElement("button");
    button.append(Object.assign(new Image(), { src: overlay, alt: "" }), caption);
    button.value = JSON.stringify(selection);
    button.onclick = () => requestSelection(selection);
    return button;
  });
  getElement(sectionId).querySelector(".tiles").replaceChildren(...buttons);
  getElement(sectionId).hidden = tiles.length === 0;
}

async function readUpload(source) {
  if (source.size > MAX_UPLOAD_BYTES) {
    throw Error(`${source.name}: is over ${MAX_UPLOAD_BYTES / 2 ** 20} MB. Scale it down`);
  }
  // Later requests send this copy, so they do not depend on the file on disk.
  const file = new File([await source.arrayBuffer()], source.name);
  return { file, previewUri: await postForJson("demo/preview", { image: file }) };
}

async function readExample({ url, name }) {
  const response = await fetchResponse(url);
  return readUpload(new File([await response.blob()], name));
}

// Show the uploaded image without a mask, and return its file.
async function showUpload(signal) {
  const { file, previewUri } = await upload;
  signal.throwIfAborted();
  showImage(previewUri);
  return file;
}

function selectFile(file) {
  if (!file) return;
  if (file !== getElement("image-file").files[0]) getElement("image-file").value = "";
  upload = readUpload(file);
  showResult(null);
  runTask("Reading the image…", showUpload);
}

function requestPrediction() {
  const sentence = getElement("expression").value.trim();
  showResult(null);
  runTask("Segmenting…", async signal => {
    if (!upload) throw Error("Choose an image, and type an expression about it.");
    const fields = { image: await showUpload(signal), sentence };
    if (!sentence) throw Error("Type an expression about this image.");
    const original = await postForJson("demo/answer", fields, signal);
    showTiles("objects", original.alternatives.objects);
    showTiles("candidates", original.alternatives.rivals);
    showResult({ fields, original, selection: {}, response: original });
  });
}

function requestSelection(selection) {
  runTask("Selecting…", async signal => {
    const response = await postForJson("demo/answer", { ...result.fields, ...selection }, signal);
    showResult({ ...result, selection, response });
  });
}

function makeSlug(text) {
  const words = text.match(/[\p{L}\p{M}\p{N}_]+/gu) ?? [];
  return [...words.join("-")].slice(0, MAX_SLUG_LENGTH).join("");
}

function requestDownload(output, suffix) {
  const { fields, selection } = result;
  const imageStem = fields.image.name.replace(/\.[^.]*$/, "");
  runTask("Preparing the download…", async () => {
    // No abort signal: the file arrives even if the user continues with another task.
    const response = await postForm("api/download", { ...fields, ...selection, output });
    const link = document.createElement("a");
    link.href = URL.createObjectURL(await response.blob());
    link.download = `${makeSlug(imageStem)}_${makeSlug(fields.sentence)}${suffix}`;
    link.click();
    URL.revokeObjectURL(link.href);
  });
}

getElement("image-file").onchange = event => selectFile(event.target.files[0]);
document.onpaste = event => selectFile(event.clipboardData.files[0]);
document.ondragover = event => event.preventDefault();
document.ondrop = event => {
  event.preventDefault();
  selectFile(event.dataTransfer.files[0]);
};
document.querySelector("form").onsubmit = event => {
  event.preventDefault();
  getElement("expression").blur(); // A phone's keyboard would cover the result.
  requestPrediction();
};
for (const button of document.querySelectorAll(".example button")) {
  button.onclick = () => {
    getElement("image-file").value = "";
    getElement("expression").value = button.textContent;
    upload = readExample(button.closest(".example").dataset);
    requestPrediction();
  };
}
getElement("overlay").onload = scrollToStage; // Only now is its height known.
getElement("overlay").onclick = event => {
  if (!result) return;
  const { width, height } = result.response;
  const bounds = event.target.getBoundingClientRect();
  const toPixel = (fraction, size) => Math.min(Math.max(0, Math.floor(fraction * size)), size - 1);
  requestSelection({
    x: toPixel((event.clientX - bounds.left) / bounds.width, width),
    y: toPixel((event.clientY - bounds.top) / bounds.height, height),
  });
};
getElement("before-venice").onclick = () => requestSelection({ before_venice: true });
getElement("reset").onclick = () =>
  runTask("", () => showResult({ ...result, selection: {}, response: result.original }));
for (const button of document.querySelectorAll("#downloads button")) {
  button.onclick = () => requestDownload(button.value, button.dataset.suffix);
}
