// Reading, recording and undoing decisions.
const MAX_UNDO_DEPTH = 100;

const getRecord = (suspect) => store.get(suspect.sampleKey) ?? store.get(suspect.labelKey);
const getLabel = (suspect) => getRecord(suspect)?.label;
const isDecided = (suspect) => getLabel(suspect) !== undefined;
const countDecided = (suspects) => suspects.filter(isDecided).length;

// One of "undecided", "keep", "change", "drop" and "relabel", which are also CSS classes.
function getAction(suspect) {
  const label = getLabel(suspect) ?? "undecided";
  if (typeof label === "string") return label;
  return label === suspect.given_label ? "keep" : "change";
}

function describeDecision(suspect, valueNames = view.value_names) {
  const texts = { undecided: "", keep: "Kept", drop: "Dropped", relabel: "To relabel" };
  return texts[getAction(suspect)] ?? `Now ${valueNames[getLabel(suspect)]}`;
}

// Records `[suspect, label]` pairs as one undo step. An undefined label returns the suspect to undecided.
function recordDecisions(decisions) {
  const changes = [];
  for (const [suspect, label] of decisions) {
    const record = label === undefined ? undefined : { dataset: datasetKey, label, time: Date.now(), row: createDecisionRow(suspect, label) };
    const recordKey = typeof label === "string" ? suspect.sampleKey : suspect.labelKey;
    for (const key of [suspect.sampleKey, suspect.labelKey]) {
      const [previous, next] = [store.get(key), key === recordKey ? record : undefined];
      if (previous?.label === next?.label) continue;
      changes.push({ key, previous, label: next?.label });
      store.set(key, next);
    }
  }
  if (!changes.length) return;
  tabStore.set("undo", [...(tabStore.get("undo") ?? []), { labelKey: decisions[0][0].labelKey, changes }].slice(-MAX_UNDO_DEPTH));
  store.set("downloadRequested", false);
}

// Reverts this tab's last action, except the samples that another tab has decided since. Returns null if there is none.
function revertLastAction() {
  const actions = tabStore.get("undo") ?? [];
  if (!actions.length) return null;
  const { labelKey, changes } = actions.at(-1);
  const getSampleKey = ({ key }) => suspectsByKey.get(key)?.sampleKey ?? key;
  const isCurrent = ({ key, label }) => store.get(key)?.label === label;
  const samples = [...Map.groupBy(changes, getSampleKey).values()];
  const revertedSamples = samples.filter((sampleChanges) => sampleChanges.every(isCurrent));
  for (const { key, previous } of revertedSamples.flat()) store.set(key, previous);
  tabStore.set("undo", actions.slice(0, -1));
  store.set("downloadRequested", false);
  return { suspect: suspectsByKey.get(labelKey), revertedCount: revertedSamples.length, skippedCount: samples.length - revertedSamples.length };
}

// The records of other datasets that earlier pages at this path stored.
function getForeignRecords() {
  return getRecords().filter(([key, { dataset }]) => dataset !== datasetKey && !suspectsByKey.has(key));
}

// This dataset's rows, also of samples that are no longer listed. A listed sample gets its current id and path.
function getDecisionRows() {
  return getRecords().flatMap(([key, { dataset, label, row }]) => {
    if (!suspectsByKey.has(key)) return dataset === datasetKey ? [{ ...row, ...view.shared_cells }] : [];
    const currentRow = createDecisionRow(suspectsByKey.get(key), label);
    const { id, path, fingerprint } = currentRow;
    const isDropBySibling = label === "drop" && currentRow.position !== row.position;
    return [isDropBySibling ? { ...row, ...view.shared_cells, id, path, fingerprint } : currentRow];
  });
}
