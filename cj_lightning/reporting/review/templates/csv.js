// Rows of corrections.csv. A row is an object of the non-empty cells, by column name.
const escapedCells = new Set(view.escaped_cells);
const escapeCell = (value) => (escapedCells.has(value) ? `'${value}` : String(value ?? ""));
const createRow = (columns, cells) => Object.fromEntries(columns.map((column, index) => [column, cells[index]]).filter(([, cell]) => cell));

// `label` is a class index, or one of "keep", "drop" and "relabel".
function createDecisionRow(suspect, label) {
  const getExplicitName = (index) => (view.value_names[index] === String(index) ? "" : view.value_names[index]);
  const values = {
    ...view.shared_cells,
    ...suspect,
    attribute: suspect.pair.attribute,
    given_name: getExplicitName(suspect.given_label),
    label,
    label_name: getExplicitName(label),
  };
  return createRow(view.csv_columns, view.csv_columns.map((column) => escapeCell(values[column])));
}

function parseCsvLine(line, columns) {
  const matches = [...`${line},`.matchAll(/(?:"((?:[^"]|"")*)"|([^,]*)),/g)];
  return createRow(columns, matches.map(([, quoted, plain]) => quoted?.replaceAll('""', '"') ?? plain));
}

// The browser does not report whether the download succeeds.
function requestDownload(rows, filename) {
  const collator = new Intl.Collator("en", { numeric: true });
  const quoteCell = (cell) => (/[",;\t\r\n]/.test(cell) ? `"${cell.replaceAll('"', '""')}"` : cell);
  const sortedRows = rows.toSorted((a, b) => collator.compare(a.id, b.id) || a.position - b.position);
  const lines = sortedRows.map((row) => view.csv_columns.map((column) => quoteCell(row[column] ?? "")).join(","));
  const text = [view.csv_columns.join(","), ...lines, ""].join("\n");
  const byteOrderMark = /[^\0-\x7f]/.test(text) ? "\ufeff" : ""; // Excel needs it to detect UTF-8
  const href = URL.createObjectURL(new Blob([byteOrderMark, text], { type: "text/csv" }));
  createElement("a", { href, download: filename }).click();
}
