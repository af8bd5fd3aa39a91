// The arithmetic of a chart. A point is [step, value, its standard error or nothing].

export const BOX = { height: 190, left: 54, right: 12, top: 8, bottom: 22 }; // in pixels
const LOG_SPAN = 100; // a narrower range reads better on a linear scale

/** An exponential moving average. It decays by the step, so it barely moves evals that lie far apart. */
export function smoothed(points, weight) {
  let [sum, total] = [0, 0];
  return points.map(([step, value], at) => {
    const kept = at && weight ** (step - points[at - 1][0]);
    [sum, total] = [sum * kept + value, total * kept + 1];
    return [step, sum / total];
  });
}

/** The outline of one standard error around a line. */
export function band(points) {
  const known = points.filter(([, , error]) => error != null);
  const edge = (sign) => known.map(([step, value, error]) => [step, value + sign * error]);
  return [...edge(1), ...edge(-1).reverse()];
}

const extent = (values) => [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b)));

/** Round numbers from `low` to `high`. */
function ticks(low, high, most, leastGap = 0) {
  const power = 10 ** Math.floor(Math.log10((high - low) / most));
  const gaps = [1, 2, 5, 10, 20].map((each) => Math.max(each * power, leastGap));
  const gap = gaps.find((each) => (high - low) / each <= most);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, at) => +((first + at) * gap).toPrecision(12));
}

/** Where steps and values lie in a chart that holds these points, and which of them to label. */
export function scales(points, width, log) {
  const [first, last] = extent(points.map(([step]) => step));
  const [start, end] = first < last ? [first, last] : [first - 1, last + 1];
  const [least, most] = extent(points.map(([, value]) => value));
  const isLog = log && least > 0 && most / least >= LOG_SPAN;
  const lift = isLog ? Math.log10 : (value) => value;
  const margin = Math.max((lift(most) - lift(least)) * 0.06, Math.abs(lift(most)) * 0.002) || 1;
  const [low, high] = [lift(least) - margin, lift(most) + margin];
  const [across, down] = [width - BOX.left - BOX.right, BOX.height - BOX.top - BOX.bottom];
  return {
    width,
    x: (step) => BOX.left + ((step - start) / (end - start)) * across,
    y: (value) => BOX.top + ((high - lift(value)) / (high - low)) * down,
    stepAt: (x) => start + ((x - BOX.left) / across) * (end - start),
    steps: ticks(start, end, width / 70, 1).filter((step) => step >= 0),
    values: isLog ? ticks(low, high, 5, 1).map((power) => 10 ** power) : ticks(low, high, 6),
  };
}
