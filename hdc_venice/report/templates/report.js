// Each test set's table and galleries, and the dialog that shows one sample.
const ROWS_PER_PAGE = 500;
const compareText = new Intl.Collator("en", { numeric: true }).compare;
// Scripts that are written without spaces have no word boundaries to require.
const WORD_CHARACTER = String.raw`(?![\p{sc=Han}\p{scx=Hira}\p{scx=Kana}\p{sc=Thai}])[\p{L}\p{N}\p{M}]`;

// Returns a pattern for each word of `query`. It matches that whole word, in any case.
function compileQuery(query) {
  return (query.normalize().match(/\S+/g) ?? []).map((term) => {
    const word = term.replace(/^\p{P}+|\p{P}+$/gu, "") || term;
    const escaped = word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
    const boundary = `(?:(?<!${WORD_CHARACTER})|(?!${WORD_CHARACTER}))`;
    return new RegExp(boundary + escaped + boundary, "iu");
  });
}

// The open dialog is an entry in the history, so that Back closes it and stays on the page.
class SampleViewer {
  constructor(dialog) {
    this.dialog = dialog;
    this.previousButton = dialog.querySelector(".previous");
    this.nextButton = dialog.querySelector(".next");
    this.previousButton.onclick = () => this.showSample(this.position - 1);
    this.nextButton.onclick = () => this.showSample(this.position + 1);
    dialog.querySelector(".close").onclick = () => dialog.close();
    dialog.onclose = () => {
      if (!dialog.open && history.state?.isViewerOpen) this.leaveHistoryEntry();
    };
    addEventListener("keydown", (event) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (dialog.open && step && !event.altKey) this.showSample(this.position + step);
    });
    addEventListener("popstate", () => {
      // The dialog can be opened again before our own `history.back()` has taken effect.
      if (this.isLeavingEntry && dialog.open) this.pushHistoryEntry();
      else dialog.close();
      this.isLeavingEntry = false;
    });
  }

  pushHistoryEntry() {
    if (!history.state?.isViewerOpen) history.pushState({ ...history.state, isViewerOpen: true }, "");
  }

  leaveHistoryEntry() {
    if (!this.isLeavingEntry) history.back();
    this.isLeavingEntry = true;
  }

  openSample(samples, position, labels) {
    this.samples = samples;
    this.labels = labels;
    this.showSample(position);
    this.dialog.showModal();
    this.pushHistoryEntry();
  }

  showSample(position) {
    const sample = this.samples[position];
    if (!sample) return;
    this.position = position;
    this.previousButton.disabled = position === 0;
    this.nextButton.disabled = position === this.samples.length - 1;
    this.dialog.querySelector("output").textContent = `${position + 1} of ${this.samples.length}`;
    this.dialog.querySelector("h3").textContent = sample.expression;
    this.dialog.querySelector(".note").textContent =
      `id ${sample.id}` + (sample.ignored === null ? "" : ". The hatched region is ignored.");
    const createFigure = (panel, title, details) => {
      const caption = createElement("figcaption", {}, createElement("b", {}, title), `: ${details}`);
      return createElement("figure", {}, panel, caption);
    };
    const targetCount = sample.targets.length;
    const targetText = ["no target", "1 target"][targetCount] ?? `${targetCount} targets`;
    this.dialog.querySelector(".gallery").replaceChildren(
      createFigure(createImagePanel(sample, "The image"), "Image", sample.imageName),
      createFigure(createGroundTruthPanel(sample), "Ground truth", targetText),
      ...sample.predictions.map(({ iou, outcome, mask }, column) => {
        const details = `${outcome}${mask === null ? ' ("none")' : ""}, IoU ${iou}`;
        return createFigure(createPredictionPanel(sample, column), this.labels[column], details);
      }),
    );
  }
}

class SampleTable {
  constructor(section, { labels, samples }, viewer) {
    this.samples = samples;
    this.filterRow = section.querySelector(".filters");
    this.controls = [...this.filterRow.querySelectorAll("[name]")];
    this.headers = [...section.querySelectorAll(".samples th")];
    this.scrollBox = section.querySelector(".samples");
    this.body = section.querySelector(".samples tbody");
    this.showMoreButton = section.querySelector(".show-more");
    this.storageKey = `${location.pathname}#${section.querySelector("h2").id}`;
    // One for each header.
    this.columns = [
      { getValue: (sample) => sample.id },
      { getValue: (sample) => sample.expression, isButton: true },
      { getValue: (sample) => sample.imageName },
      { getValue: (sample) => sample.targets.length },
      ...labels.map((_, column) => ({
        getValue: (sample) => sample.predictions[column].iou,
        getChange: (sample) => sample.predictions[column].change,
      })),
      { getValue: (sample) => sample.predictions[0].outcome },
    ];

    for (const control of this.controls) {
      control.oninput = () => this.updateState({ [control.name]: control.value });
    }
    for (const [sortColumn, header] of this.headers.entries()) {
      const getDirection = () => (header.ariaSort === "ascending" ? -1 : 1);
      header.onclick = () => this.updateState({ sortColumn, sortDirection: getDirection() });
    }
    this.showMoreButton.onclick = () => this.appendRows();
    this.body.onclick = ({ target }) =>
      viewer.openSample(this.matches, target.closest("tr").sectionRowIndex, labels);
    this.state = { query: "", outcome: "", comparison: "", sortColumn: null, sortDirection: 1 };
    this.updateState(history.state?.[this.storageKey]);
  }

  // The controls and the rows are both set from the state, which the history keeps for Back.
  updateState(changes) {
    Object.assign(this.state, changes);
    for (const control of this.controls) {
      if (control.value !== this.state[control.name]) control.value = this.state[control.name];
      if (control.selectedIndex < 0) control.selectedIndex = 0;  // The report was written again.
      this.state[control.name] = control.value;
    }
    const { query, outcome, comparison, sortColumn, sortDirection } = this.state;
    const patterns = compileQuery(query);
    const [comparedColumn, change] = comparison.split(",").map(Number);
    this.matches = this.samples.filter(({ id, expression, imageName, predictions }) =>
      (!outcome || predictions[0].outcome === outcome) &&
      (!comparison || predictions[comparedColumn].change === change) &&
      patterns.every((pattern) => pattern.test(`${id} ${expression} ${imageName}`.normalize())));
    for (const header of this.headers) header.ariaSort = null;
    if (this.headers[sortColumn]) {
      const header = this.headers[sortColumn];
      const { getValue } = this.columns[sortColumn];
      const compareValues = header.className === "text" ? compareText : (a, b) => a - b;
      header.ariaSort = sortDirection > 0 ? "ascending" : "descending";
      this.matches.sort((a, b) => sortDirection * compareValues(getValue(a), getValue(b)));
    }
    this.body.replaceChildren();
    this.scrollBox.scrollTop = 0;
    this.appendRows();
    history.replaceState({ ...history.state, [this.storageKey]: this.state }, "");
  }

  appendRows() {
    const start = this.body.rows.length;
    for (const sample of this.matches.slice(start, start + ROWS_PER_PAGE)) {
      const cells = this.columns.map(({ getValue, getChange, isButton }, index) => {
        const { className, textContent: label } = this.headers[index];
        const value = getValue(sample);
        const content = isButton ? createElement("button", { type: "button" }, value) : value;
        const cell = createElement("td", { className }, content);
        cell.dataset.label = label;
        if (getChange) cell.dataset.change = getChange(sample);
        return cell;
      });
      this.body.append(createElement("tr", {}, ...cells));
    }
    const rowCount = this.body.rows.length;
    const isTruncated = rowCount < this.matches.length;
    this.filterRow.querySelector("output").textContent =
      `${this.matches.length} of ${this.samples.length} samples` +
      (isTruncated ? `, the first ${rowCount} shown` : "");
    this.showMoreButton.hidden = !isTruncated;
  }
}

const viewer = new SampleViewer(document.querySelector("dialog"));
for (const section of document.querySelectorAll(".test-set")) {
  const { labels, samples } = JSON.parse(section.querySelector("script").textContent);
  const table = new SampleTable(section, { labels, samples }, viewer);
  for (const button of section.querySelectorAll("[data-outcome], [data-comparison]")) {
    button.onclick = () => {
      table.updateState({ query: "", outcome: "", comparison: "", ...button.dataset });
      table.filterRow.scrollIntoView();
    };
  }
  for (const figure of section.querySelectorAll("[data-sample]")) {
    const sample = samples[figure.dataset.sample];
    const columns = JSON.parse(figure.dataset.columns);
    const panels = columns.map((column) => createPredictionPanel(sample, column));
    figure.querySelector(".panels").append(createGroundTruthPanel(sample), ...panels);
    const gallerySamples = [...figure.parentElement.children].map(({ dataset }) => samples[dataset.sample]);
    figure.onclick = () => viewer.openSample(gallerySamples, gallerySamples.indexOf(sample), labels);
  }
}
