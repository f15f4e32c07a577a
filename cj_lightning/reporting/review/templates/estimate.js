// A port of `apply_review` in pipeline/review.py. A histogram stands for the rows; `estimateRows` can have decisions.
const histogram = view.estimate?.histogram.map(([prior, count]) => createPoint(prior, { count }));
const estimateRows = view.estimate?.rows.prior.map((prior, index) => {
  const { rank, disagrees, is_wrong: isWrong, is_evidence: isEvidence } = view.estimate.rows;
  const outcome = { isReviewed: true, isWrong: isWrong?.[index] ?? undefined, isEvidence: isEvidence?.[index] ?? true };
  return createPoint(prior, { suspect: allSuspects[index], rank: rank[index], disagrees: disagrees?.[index], ...outcome });
});
const rowsBySuspect = new Map(estimateRows?.map((row) => [row.suspect, row]));
const sumOverAllRows = (getValue) => sumOver(histogram, (bin) => bin.count * getValue(bin));
const getSampleWeight = ({ prior }) => Math.sqrt(prior * (1 - prior)) + parameters.min_weight;

// A drop is an error of the label that was shown, and says nothing about the sample's other labels.
function updateOutcome(row) {
  const { suspect } = row;
  const record = getRecord(suspect);
  const isDropBySibling = record?.label === "drop" && record.row.position !== suspect.position?.toString();
  const label = (isDropBySibling ? store.get(suspect.labelKey) : record)?.label;
  row.isReviewed = record !== undefined;
  row.isWrong = label === undefined ? undefined : label !== getKeptLabel(suspect);
}

// `_find_representative_rows`.
function selectRepresentativeRows(decidedRows) {
  const rankedRows = decidedRows.toSorted((a, b) => a.rank - b.rank);
  let [bestScore, runLength] = [0, 0];
  for (const [index, row] of rankedRows.entries()) {
    const score = index + 1 - parameters.decided_per_skipped_row * (row.rank - index);
    if (score > bestScore) [bestScore, runLength] = [score, index + 1];
  }
  const lowRank = Math.floor(sumOverAllRows(() => 1) / 2);
  const lowKeptCount = sumOver(rankedRows, (row) => !row.isWrong && row.rank >= lowRank);
  return lowKeptCount < parameters.min_low_kept_fraction * (rankedRows.length - runLength) ? rankedRows.slice(0, runLength) : rankedRows;
}

// The decided draws in the longest prefix of the sample that is decided too often for chance, or none.
function findSampleDraws(decidedRows) {
  const chance = sumOver(decidedRows, getSampleWeight) / sumOverAllRows(getSampleWeight);
  if (chance >= parameters.decided_fraction) return [];
  const gain = Math.min(Math.log(parameters.decided_fraction / chance), parameters.max_gain);
  const loss = Math.log((1 - parameters.decided_fraction) / (1 - chance));
  const draws = view.estimate.draws.map((index) => estimateRows[index]);
  let [score, bestScore, bestLength] = [0, parameters.min_log_likelihood_ratio, 0];
  for (const [index, row] of draws.entries()) {
    score += row.isWrong === undefined ? loss : gain;
    if (score > bestScore) [bestScore, bestLength] = [score, index + 1];
  }
  return draws.slice(0, bestLength).filter((row) => row.isWrong !== undefined);
}

// `ProbabilitySample.compute_interval`, as counts of rows.
function computeSampleInterval(draws, getProbability) {
  const [rows, totalWeight] = [[...new Set(draws)], sumOverAllRows(getSampleWeight)];
  const getWeight = (row) => -1 / Math.expm1(draws.length * Math.log1p(-getSampleWeight(row) / totalWeight));
  const getResidual = (row) => row.isWrong - getProbability(row);
  const total = sumOverAllRows(getProbability) + sumOver(rows, (row) => getResidual(row) * getWeight(row));
  const sampleVariance = sumOver(rows, (row) => getResidual(row) ** 2 * getWeight(row) * (getWeight(row) - 1));
  const variance = Math.max(sampleVariance, sumOverAllRows((bin) => getProbability(bin) * (1 - getProbability(bin)) * (getWeight(bin) - 1)));
  const maxWeight = Math.max(...histogram.map(getWeight));
  return [total - parameters.normal_quantile * Math.sqrt(variance), total + parameters.normal_quantile * Math.sqrt(variance + maxWeight * (maxWeight - 1))];
}

function computeEstimate() {
  for (const row of estimateRows) if (row.suspect) updateOutcome(row);
  const decidedRows = estimateRows.filter((row) => row.isWrong !== undefined);
  const draws = findSampleDraws(decidedRows);
  const fitRows = (rows) => fitRecalibration([...new Set([...rows.filter((row) => row.isEvidence), ...draws])]);
  const fits = [selectRepresentativeRows(decidedRows), decidedRows].map(fitRows);
  const getProbability = (point) => Math.min(fits[0](point), fits[1](point));
  const [rowCount, errorCount] = [sumOverAllRows(() => 1), sumOverAllRows(getProbability)];
  const estimate = {
    rate: queue.noise_rate,
    interval: queue.noise_rate_interval,
    remainingCount: Math.max(0, errorCount - sumOver(estimateRows, (row) => (row.isReviewed ? getProbability(row) : 0))),
    getProbability: (suspect) => getProbability(rowsBySuspect.get(suspect)),
  };
  if (view.has_masks || !decidedRows.some((row) => row.suspect)) return estimate; // a rate of pixels is not a mean of the rows

  const keptRows = decidedRows.filter((row) => !row.isWrong);
  const count = errorCount + sumOver(decidedRows, (row) => row.isWrong - getProbability(row));
  const [priorLow, priorHigh] = view.estimate.prior_interval.map((bound) => bound * rowCount);
  const [low, high] = draws.length ? computeSampleInterval(draws, getProbability) : [priorLow, priorHigh - sumOver(keptRows, (row) => row.disagrees)];
  const bounds = [Math.min(Math.max(low, decidedRows.length - keptRows.length), count), Math.max(Math.min(high, rowCount - keptRows.length), count)];
  return { ...estimate, rate: count / rowCount, interval: bounds.map((bound) => bound / rowCount) };
}
