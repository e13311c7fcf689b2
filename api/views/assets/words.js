// Formats quantities in the same way as units.py.
const fourDigits = new Intl.NumberFormat("en", { maximumSignificantDigits: 4, useGrouping: false, roundingMode: "halfEven" });
const inUnits = (value, units) => {
  const [scale, unit] = units.find(([scale]) => value >= scale) ?? units.at(-1);
  return `${fourDigits.format(value / scale)} ${unit}`;
};
const size = (bytes) => inUnits(bytes, ["PiB", "TiB", "GiB", "MiB", "KiB", "B"].map((unit, n) => [1024 ** (5 - n), unit]));
const duration = (seconds) => inUnits(seconds, [[1, "s"], [1e-3, "ms"], [1e-6, "us"], [1e-9, "ns"]]);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const capitalised = (text) => text[0].toUpperCase() + text.slice(1);
const sum = (values) => values.reduce((a, b) => a + b, 0);
const largest = (values) => values.reduce((a, b) => Math.max(a, b), 0);
const ascending = (numbers) => [...numbers].sort((a, b) => a - b);

function ranksText(ranks) {
  const words = [];
  for (let first = 0, last; first < ranks.length; first = last + 1) {
    const step = ranks[first + 1] - ranks[first];
    for (last = first; ranks[last + 1] - ranks[last] === step; ) last++;
    if (last - first < (step === 1 ? 2 : 3)) last = first;
    const rest = step === 1 ? `-${ranks[last]}` : `,${ranks[first + 1]}..${ranks[last]}`;
    words.push(`${ranks[first]}${last > first ? rest : ""}`);
  }
  return words.join(",");
}

function ranksLegend(texts) {
  const ranks = /(\d+),(\d+)\.\.(\d+)/.exec(texts.join("\n"));
  const runs = /\d+:\d+ & \d+:\d+ \.\. \d+:\d+/.exec(texts.join("\n"));
  return [
    ranks && `${ranks[0]} means the ranks from ${ranks[1]} to ${ranks[3]} in steps of ${ranks[2] - ranks[1]}`,
    runs && `${runs[0]} means these runs of indices, and those between at equal steps`,
  ].filter(Boolean);
}

function runText([start, length, blocks, stride]) {
  const [first, second, third, last] = [0, 1, 2, blocks - 1].map((n) => `${start + n * stride}:${start + n * stride + length}`);
  return blocks > 3 ? `${first} & ${second} .. ${last}` : [first, second, third].slice(0, blocks).join(" & ");
}
