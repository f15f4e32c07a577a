// The card of the current suspect, and the card that replaces it at the end of a list.
const EXCERPT_LENGTH = 400; // characters
const EXCERPT_CONTEXT_LENGTH = 36; // before a highlighted token
let renderedSuspect;

function createText([prefix, token, suffix]) {
  return createElement("p", { dir: "auto" }, prefix, token && createElement("mark", {}, token), suffix);
}

function createExcerpt([prefix, token, suffix]) {
  const isCut = token && prefix.length > EXCERPT_CONTEXT_LENGTH;
  const start = isCut ? `… ${prefix.slice(-EXCERPT_CONTEXT_LENGTH).replace(/^\S* /, "")}` : prefix.slice(0, EXCERPT_LENGTH);
  return createText([start, token, suffix.slice(0, EXCERPT_LENGTH)]);
}

function createCompactPreview({ image, text, problem }) {
  if (image !== undefined) return createElement("img", { src: getImageUri(image), alt: "" });
  return text ? createExcerpt(text) : createElement("p", { className: "hint" }, problem ?? "No preview");
}

function createSampleViews({ id, image, panels, text, problem }) {
  const createImage = (index, caption) => createElement("img", { src: getImageUri(index), alt: `${caption} of sample ${id}` });
  const createPanel = ([caption, index]) => createElement("figure", {}, createImage(index, caption), createElement("figcaption", {}, caption));
  if (view.has_masks && image !== undefined) return [...(panels ?? []), ["Suspect pixels", image]].map(createPanel);
  const hint = problem ?? "No preview. To see samples, write this page with the dataset or a preview function.";
  const views = [image !== undefined && createImage(image, "Image"), text && Object.assign(createText(text), { tabIndex: 0 })].filter(Boolean);
  return views.length ? views : [createElement("span", { className: "hint" }, hint)];
}

function createClassLabel(code) {
  const { name, color } = view.classes[code];
  return createElement("span", {}, color ? createElement("i", { className: "swatch", style: `background: rgb(${color})` }) : "", name);
}

function createNeighborView(index, note) {
  const neighbor = view.findings.neighbors[index];
  const caption = [note, view.value_names[neighbor.given_label], `id ${neighbor.id}`].filter(Boolean).join(" · ");
  const preview = "image" in neighbor || neighbor.text ? createCompactPreview(neighbor) : "";
  return createElement("figure", { title: caption, className: note ? "duplicate" : "" }, preview, createElement("figcaption", {}, caption));
}

function renderSample(suspect) {
  const positionText = "position" in suspect ? ` · ${suspect.pair.attribute ?? `token ${suspect.position}`}` : "";
  const areaText = "suspect_share" in suspect ? `, ${formatPercent(suspect.suspect_share)} of pixels suspect` : "";
  const probabilityText = `${formatPercent(Math.min(0.99, suspect.error_probability), 0)} likely wrong${areaText}`;
  Object.assign($("sample-title"), { textContent: `Sample ${suspect.id}${positionText}`, href: formatLink(suspect) });
  Object.assign($("sample-path"), { textContent: suspect.path ?? "", title: suspect.path ?? "" });
  $("error-probability").textContent = suspect.is_outlier ? "Belongs to no class: the suggestion is to drop it" : probabilityText;
  if (view.findings) $("neighbors").replaceChildren(...suspect.neighbors.map((index, rank) => createNeighborView(index, suspect.notes[rank])));
  $("sample").replaceChildren(...createSampleViews(suspect));
  $("legend").replaceChildren(...(suspect.legend ?? []).map(createClassLabel));
  for (const role of ["given", "suggested"]) {
    const code = suspect.pair[`${role}_class`];
    $(`${role}-name`).replaceChildren(createClassLabel(code));
    $(`${role}-examples`).replaceChildren(...view.classes[code].examples.map(createCompactPreview));
  }
  if (suspect.is_outlier) for (const [id, content] of [["suggested-name", "Drop"], ["suggested-examples", ""]]) $(id).textContent = content;
  const mark = $("sample").querySelector("mark");
  if (mark) mark.parentNode.scrollTop = mark.offsetTop - mark.parentNode.clientHeight / 3;
}

// The step to offer at the end of the list: a caption and a function.
function getNextStep() {
  const isUnfinished = ({ suspects }) => !suspects.every(isDecided);
  const nextPair = selection.pair && pairsBySize.find((pair) => pair !== selection.pair && isUnfinished(pair));
  const undecidedCount = queue.suspects.length - countDecided(queue.suspects);
  if (nextPair && !hasSearchFilter()) return [`Next pair: ${nextPair.title}`, () => resetFilters(nextPair)];
  if (undecidedCount) return [`Review the ${formatCount(undecidedCount)} undecided suspects`, () => resetFilters()];
  return [`Save ${view.filename}`, saveCorrections];
}

function describeEnd() {
  const count = formatCount(selection.suspects.length);
  if (selection.mode === "measure") return `Measurement finished: all ${count} samples are reviewed.`;
  if (selection.mode === "findings") return `All ${count} outliers and duplicates are reviewed.`;
  if (hasSearchFilter()) return selection.suspects.length ? `All ${count} matches are reviewed.` : "No suspect matches.";
  if (selection.pair) return `${selection.pair.title} is finished: all ${count} suspects are reviewed.`;
  return queue.suspects.length ? `Queue finished: all ${count} suspects are reviewed.` : view.empty_text;
}

function renderCard() {
  const suspect = selection.mode === "grid" ? undefined : getCurrentSuspect();
  $("sample-card").hidden = !suspect;
  $("end-card").hidden = !selection.isAtEnd;
  if (selection.isAtEnd) {
    $("end-text").textContent = describeEnd();
    $("next-step-text").textContent = getNextStep()[0];
    $("next-step").hidden = !queue.suspects.length && !getDecisionRows().length;
  }
  if (suspect && suspect !== renderedSuspect) renderSample(suspect); // otherwise a long text keeps its scroll position
  if (suspect) Object.assign($("decision"), { className: `tag ${getAction(suspect)}`, textContent: describeDecision(suspect) });
  renderedSuspect = suspect;
}
