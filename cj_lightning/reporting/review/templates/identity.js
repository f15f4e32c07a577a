// Matches stored decisions to this page's suspects: by fingerprint, or else by id within the same dataset.
const FORMAT_1_COLUMNS = ["id", "position", "attribute", "split", "given_label", "given_name", "label", "label_name", "source"];

// Corrected labels leave a dataset the same: its sampled labels need only agree halfway between chance and 100%.
function isSameDataset(a, b) {
  if (a.id_checksum !== b.id_checksum) return false;
  const countMatches = (label) => b.labels.filter((other) => other === label).length;
  const chanceCount = sumOver(a.labels, countMatches) / a.labels.length;
  return a.labels.filter((label, index) => label === b.labels[index]).length >= (a.labels.length + chanceCount) / 2;
}

function registerDataset() {
  const signatures = store.get("datasets") ?? {};
  const newKey = `${view.dataset.id_checksum}.${view.dataset.label_checksum}`;
  const key = Object.keys(signatures).find((each) => isSameDataset(signatures[each], view.dataset)) ?? newKey;
  store.set("datasets", { ...signatures, [key]: view.dataset });
  return key;
}

const datasetKey = registerDataset();

// A keyword ("drop", or a mask's decision) applies to the whole sample, and a class index to one label.
function createKey(sample, row, isSampleKey) {
  return JSON.stringify([row.split, sample, ...(isSampleKey ? [] : [row.attribute ?? row.position, row.given_name ?? row.given_label])]);
}

// Duplicates share a fingerprint, so they are keyed by id.
function assignKeys() {
  const suspectsByFingerprint = Map.groupBy(allSuspects, (suspect) => suspect.fingerprint);
  for (const suspect of allSuspects) {
    const isUnique = suspect.fingerprint && suspectsByFingerprint.get(suspect.fingerprint).every(({ id }) => id === suspect.id);
    const row = createDecisionRow(suspect);
    const sample = isUnique ? suspect.fingerprint : [datasetKey, row.id];
    Object.assign(suspect, { sampleKey: createKey(sample, row, true), labelKey: createKey(sample, row, false) });
  }
}

// Format 1 has the key [label checksum, split, id, position, given name], and a CSV line as `row`.
function migrateFormat1() {
  const oldStore = new EntryStore("localStorage", 1);
  for (const [key, { label, row: line }] of [...oldStore.entries].filter(([each]) => isRecordKey(each))) {
    const [labelChecksum] = JSON.parse(key);
    const dataset = labelChecksum === view.dataset.label_checksum ? datasetKey : String(labelChecksum);
    const row = parseCsvLine(line, FORMAT_1_COLUMNS);
    store.set(createKey([dataset, row.id], row, typeof label === "string"), { dataset, label, time: 0, row });
    if (store.isPersistent) oldStore.set(key, null);
  }
}

// Moves the records of this dataset that an earlier page keyed differently, with or without a fingerprint.
function rekeyRecords() {
  const suspectsById = Map.groupBy(allSuspects, (suspect) => escapeCell(suspect.id));
  for (const [key, record] of getRecords().filter(([, { dataset }]) => dataset === datasetKey)) {
    const { row, label } = record;
    const isSampleKey = typeof label === "string";
    const isMatch = (other) => createKey(null, other, isSampleKey) === createKey(null, row, isSampleKey)
      && (!row.fingerprint || !other.fingerprint || row.fingerprint === other.fingerprint);
    const suspect = suspectsByKey.has(key) ? null : suspectsById.get(row.id)?.find((each) => isMatch(createDecisionRow(each)));
    const newKey = suspect?.[isSampleKey ? "sampleKey" : "labelKey"];
    if (!newKey || store.get(newKey)) continue;
    store.set(newKey, record);
    if (store.isPersistent) store.set(key, null);
  }
}

// A class keeps its name when others are added or removed. A record whose class is gone leaves this dataset.
function renumberClasses() {
  const names = view.value_names.map(escapeCell);
  for (const [key, record] of getRecords().filter(([each, { row }]) => row.label_name && suspectsByKey.has(each))) {
    const label = names.indexOf(record.row.label_name);
    if (names[record.label] === record.row.label_name) continue;
    if (label < 0) store.set(JSON.stringify([key]), { ...record, dataset: null });
    store.set(key, label < 0 ? null : { ...record, label });
  }
}

assignKeys();
const suspectsByKey = new Map(allSuspects.flatMap((suspect) => [[suspect.sampleKey, suspect], [suspect.labelKey, suspect]]));
migrateFormat1();
rekeyRecords();
renumberClasses();
