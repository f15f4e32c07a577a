// A port of algorithms/review/recalibration.py: a shift of the log odds, linear between knots, fitted to decisions.
const parameters = view.estimate?.parameters;
const computeSigmoid = (logOdds) => 1 / (1 + Math.exp(-logOdds));
const computeDot = (a, b) => sumOver(a, (value, index) => value * b[index]);

// A probability's log odds, and the weight of each knot in an interpolation at that point.
function createPoint(prior, properties) {
  const { knots, max_log_odds: maxLogOdds } = parameters;
  const logOdds = Math.max(-maxLogOdds, Math.min(maxLogOdds, Math.log(prior / (1 - prior))));
  const position = Math.max(knots[0], Math.min(knots.at(-1), logOdds));
  const left = Math.min(knots.findLastIndex((knot) => knot <= position), knots.length - 2);
  return { prior, logOdds, left, fraction: (position - knots[left]) / (knots[left + 1] - knots[left]), ...properties };
}

function applyShifts({ logOdds, left, fraction }, shifts) {
  return computeSigmoid(logOdds + shifts[left] * (1 - fraction) + shifts[left + 1] * fraction);
}

// Gauss-Jordan elimination. `matrix` is positive definite, so it needs no pivoting.
function solveLinearSystem(matrix, vector) {
  let rows = matrix.map((row, index) => [...row, vector[index]]);
  for (const pivot of vector.keys()) {
    const pivotRow = rows[pivot].map((value) => value / rows[pivot][pivot]);
    rows = rows.map((row, index) => (index === pivot ? pivotRow : row.map((value, column) => value - row[pivot] * pivotRow[column])));
  }
  return rows.map((row) => row.at(-1));
}

function fitShifts(points) {
  let shifts = parameters.knots.map(() => 0);
  for (let stepCount = 0; stepCount < parameters.max_step_count; stepCount++) {
    const information = parameters.precision.map((row) => [...row]);
    const gradient = parameters.precision.map((row) => -computeDot(row, shifts));
    for (const point of points) {
      const { left, fraction, isWrong } = point;
      const probability = applyShifts(point, shifts);
      const residual = Number(isWrong) - probability;
      const variance = probability * (1 - probability);
      gradient[left] += residual * (1 - fraction);
      gradient[left + 1] += residual * fraction;
      information[left][left] += variance * (1 - fraction) ** 2;
      information[left + 1][left + 1] += variance * fraction ** 2;
      information[left + 1][left] = information[left][left + 1] += variance * fraction * (1 - fraction);
    }
    const step = solveLinearSystem(information, gradient);
    const stepSize = Math.max(...step.map(Math.abs));
    shifts = shifts.map((shift, index) => shift + step[index] / Math.max(stepSize, 1));
    if (stepSize < 1e-6) break;
  }
  return shifts;
}

// Returns a function from a point to its new probability. The ranking is preserved.
function fitRecalibration(points) {
  const [{ knots, min_slope: minSlope }, shifts] = [parameters, fitShifts(points)];
  for (let index = knots.length - 2; index >= 0; index--) {
    shifts[index] = Math.min(shifts[index], shifts[index + 1] + (1 - minSlope) * (knots[index + 1] - knots[index]));
  }
  return (point) => applyShifts(point, shifts);
}
