// The embedded data. A suspect is one label to review; a sentence or a multilabel sample may have several.
const queue = JSON.parse(document.getElementById("queue").textContent);
const view = JSON.parse(document.getElementById("view").textContent);
const imageElements = [...$("images").content.children];
const getImageUri = (index) => imageElements[index].textContent;
const allSuspects = [...queue.suspects, ...view.unflagged_rows];
view.findings?.rows.forEach((finding, index) => Object.assign(allSuspects[index], finding));

for (const pair of view.pairs) {
  for (const index of pair.row_indices) allSuspects[index].pair = pair;
  pair.suspects = pair.row_indices.filter((index) => index < queue.suspects.length).map((index) => allSuspects[index]);
}
const pairsBySize = view.pairs.filter((pair) => pair.suspects.length).sort((a, b) => b.suspects.length - a.suspects.length);

// A mask has no class to accept or keep, so its decisions are keywords.
const getAcceptedLabel = (suspect) => (view.has_masks ? "relabel" : suspect.is_outlier ? "drop" : suspect.suggested_label);
const getKeptLabel = (suspect) => (view.has_masks ? "keep" : suspect.given_label);
