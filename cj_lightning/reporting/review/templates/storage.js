// JSON entries in the browser's storage, cached in memory so that the page also works without it.
class EntryStore {
  entries = new Map();
  isPersistent = true;

  // The prefix has the page's path, so entries persist when a later run overwrites the file.
  constructor(areaName, format) {
    this.prefix = `cj-lightning:${format}:${location.pathname}:`;
    this.#accessArea(() => {
      this.area = window[areaName];
      for (const key of Object.keys(this.area)) this.reloadEntry(key);
    });
  }

  #accessArea(operation) {
    try {
      operation();
    } catch {
      this.isPersistent = false; // disabled, or over its quota
    }
  }

  #cacheEntry(key, value) {
    if (value) this.entries.set(key, value);
    else this.entries.delete(key);
  }

  reloadEntry(storageKey) {
    if (storageKey.startsWith(this.prefix)) this.#cacheEntry(storageKey.slice(this.prefix.length), JSON.parse(this.area.getItem(storageKey)));
  }

  get(key) {
    return this.entries.get(key);
  }

  // A falsy `value` deletes the entry.
  set(key, value) {
    this.#cacheEntry(key, value);
    this.#accessArea(() => (value ? this.area.setItem(this.prefix + key, JSON.stringify(value)) : this.area.removeItem(this.prefix + key)));
  }
}

// Storage format 2. Each decision is a separate entry, so that tabs do not overwrite each other's decisions.
//   "datasets": the signatures of the datasets seen at this path
//   "downloadRequested": true if no decision has changed since the last download
//   [split, sample] or [split, sample, position, given name]: a record, { dataset, label, time, row }
const store = new EntryStore("localStorage", 2);
const tabStore = new EntryStore("sessionStorage", 2); // "undo": this tab's actions
const isRecordKey = (key) => key.startsWith("[");
const getRecords = () => [...store.entries].filter(([key]) => isRecordKey(key));
