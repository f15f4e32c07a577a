// What the buttons and keys do.

// Calls `onReady` with the suspects that a decision applies to. An off-screen sample is only scrolled into view.
function withTargets(onReady) {
  if (selection.mode === "grid") return onReady(getBulkTargets().marked);
  if (isOnScreen($("sample"))) return onReady([getCurrentSuspect()]);
  $("sample").scrollIntoView({ block: "center", inline: "center" });
  return showMessage("Nothing was decided, because the sample was off screen.");
}

// `getNewLabel` returns undefined to reset a suspect to undecided.
function decideSuspects(suspects, getNewLabel) {
  if (!suspects.length) return;
  recordDecisions(suspects.map((suspect) => [suspect, getNewLabel(suspect)]));
  const outcomes = Map.groupBy(suspects, getAction);
  const names = { undecided: "undecided again", keep: "kept", change: "changed", drop: "dropped", relabel: "to relabel" };
  const summary = [...outcomes].map(([action, group]) => `${group.length} ${names[action]}`).join(", ");
  showMessage(suspects.length > 1 ? summary : `Sample ${suspects[0].id}: ${describeDecision(suspects[0]) || names.undecided}`);
  for (const suspect of suspects) selection.marked.delete(suspect);
  if (outcomes.has("undecided")) return;
  if (selection.mode !== "grid") selectUndecided(selection.index + 1);
  else if ([...grid.tiles.keys()].every(isDecided)) selectUndecided(getPageStart() + grid.pageSize);
}

function acceptPage() {
  const getNewLabel = (suspect) => (selection.marked.has(suspect) ? getKeptLabel : getAcceptedLabel)(suspect);
  const { marked, unmarked } = getBulkTargets();
  decideSuspects([...unmarked, ...marked.filter((suspect) => getAction(suspect) !== "drop")], getNewLabel);
}

function undoAction() {
  const result = revertLastAction();
  if (!result) return showMessage("Nothing to undo in this tab.");
  if (result.suspect) selectSuspect(result.suspect);
  const skippedText = result.skippedCount ? ` Another tab has since decided ${formatCount(result.skippedCount)}, which remain.` : "";
  return showMessage(`Samples restored: ${formatCount(result.revertedCount)}.${skippedText}`);
}

function saveCorrections() {
  const rows = getDecisionRows();
  requestDownload(rows, view.filename);
  store.set("downloadRequested", true);
  showMessage(`Requested a download of ${view.filename}. Decisions in it: ${formatCount(rows.length)}.`);
}

function deleteForeignRecords() {
  if (!confirm("Delete these decisions from the browser? Downloaded files are not affected.")) return;
  for (const [key] of getForeignRecords()) store.set(key, null);
}

// At the end of a list, the first move returns to the last suspect shown. In the grid, Shift extends the marks.
function moveSelection(offset, { shiftKey }) {
  const previousIndex = selection.index;
  selectIndex(selection.isAtEnd ? previousIndex : previousIndex + offset);
  if (selection.mode !== "grid" || selection.isAtEnd) return;
  if (shiftKey) toggleMark(selection.index, true);
  else selection.anchorIndex = selection.index;
}

const createDecisionCommand = (getNewLabel) => () => withTargets((suspects) => decideSuspects(suspects, getNewLabel));
const DECISION_COMMANDS = {
  acceptSuggestion: createDecisionCommand(getAcceptedLabel),
  keepLabel: createDecisionCommand(getKeptLabel),
  dropSample: createDecisionCommand(() => "drop"),
  resetDecision: createDecisionCommand(() => undefined),
  pickClass: () => withTargets((suspects) => openPicker((label) => decideSuspects(suspects, () => label))),
  acceptPage,
};
const COMMANDS = {
  ...DECISION_COMMANDS,
  selectPrevious: (event) => moveSelection(-1, event),
  selectNext: (event) => moveSelection(1, event),
  selectAbove: (event) => moveSelection(-grid.columnCount, event),
  selectBelow: (event) => moveSelection(grid.columnCount, event),
  showPreviousPage: () => moveSelection(-grid.pageSize, {}),
  showNextPage: () => moveSelection(grid.pageSize, {}),
  showSingle: () => setMode("single"),
  showGrid: () => {
    setMode("grid");
    showMessage("Click the exceptions; Shift marks a range.");
  },
  showMeasurement: () => {
    setMode("measure");
    showMessage("A random sample: decide it in order. About 30 give a confidence interval.");
  },
  showFindings: () => setMode("findings"),
  markCurrent: ({ shiftKey }) => getCurrentSuspect() && toggleMark(selection.index, shiftKey),
  clearFilter: () => resetFilters(),
  focusSearch: () => $("search").select(),
  takeNextStep: () => getNextStep()[1](),
  saveForeignRecords: () => requestDownload(getForeignRecords().map(([, { row }]) => row), "earlier-decisions.csv"),
  deleteForeignRecords,
  toggleAllMarks,
  undoAction,
  saveCorrections,
};
