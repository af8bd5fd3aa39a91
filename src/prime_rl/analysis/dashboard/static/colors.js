// Which run is drawn in which colour. No two that are overlaid look alike, and none changes while it is shown.

const SHADES = ["black 32%", "white 48%", "black 16%", "white 25%", "black 45%", "white 66%"];
const given = new Map(); // to each run that is shown: its family, its hue's place in the palette, and its shade

function choose({ number, family }, hues) {
  const others = [...given.values()];
  const sharing = (hue) => others.filter((other) => other.hue === hue);
  const inTurn = Array.from({ length: hues }, (_, at) => (number + at) % hues);
  const leastUsed = inTurn.reduce((a, b) => (sharing(b).length < sharing(a).length ? b : a));
  const hue = others.find((other) => other.family === family)?.hue ?? leastUsed;
  let shade = 0;
  while (sharing(hue).some((other) => other.shade === shade)) shade++;
  return { family, hue, shade };
}

/** The CSS colour of each of the runs, by name. Where two want the same one, the earlier gets it. */
export function colorsOf(runs, palette) {
  for (const name of given.keys()) if (!runs.some((run) => run.name === name)) given.delete(name);
  for (const { name, color } of runs) if (!given.has(name)) given.set(name, choose(color, palette.length));
  const css = ({ hue, shade }) => (
    shade ? `color-mix(in oklab, ${palette[hue]}, ${SHADES[(shade - 1) % SHADES.length]})` : palette[hue]
  );
  return new Map([...given].map(([name, color]) => [name, css(color)]));
}
