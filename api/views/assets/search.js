// Finds tensors by the patterns of names.py, or else by words. Case is ignored.

// Checkpoints put these words in names, and job files often leave them out.
const FILLERS = ["model", "self", "attn", "mlp", "proj", "weight"];

// A pattern's ranges stand for the numbers in `names` that lie in them.
function regexOf(pattern, names) {
  const parts = pattern.replaceAll("{i}", "*").split(/([*?]+|\{\d{1,9}(?:[-,]\d{1,9})*\})/).map((part, place) => {
    if (place % 2 === 0) return part.replace(/[\\^$.+()[\]{}|]/g, "\\$&");
    if (part[0] !== "{") return part.replaceAll("*", "").replaceAll("?", ".") + (part.includes("*") ? ".*" : "");
    const runs = part.slice(1, -1).split(",").map((run) => run.split("-").map(Number));
    const numbers = [...new Set(names.join(" ").match(/\d+/g))];
    const own = numbers.filter((n) => runs.some((run) => run[0] <= n && n <= run.at(-1)));
    return `(?<!\\d)(?:${own.join("|") || "(?!)"})`;
  });
  return parts.join("") + (/[\d}]$/.test(pattern) ? "(?!\\d)" : "");
}

// Returns regular expressions for some words, from the strictest reading to the loosest.
function readingsOf(words) {
  const isNumber = (word) => /\d/.test(word);
  // A number or a short word must be whole, so that "k" does not find "block".
  const regexes = words.map((word) => {
    if (isNumber(word)) return `(?<!\\d)${word}(?!\\d)`;
    return word.length < 3 ? `(?<![a-z])${word}(?![a-z])` : `${word}[a-z]*`;
  });
  const gap = "[^a-z\\d]*";
  // In "layer 1 expert 2", each number belongs to the word before it.
  const phrases = [];
  regexes.forEach((regex, n) => phrases.push(n && isNumber(words[n]) ? phrases.pop() + gap + regex : regex));
  const inAnyOrder = (parts) => `^${parts.map((part) => `(?=.*${part})`).join("")}`;
  return words.length ? [regexes.join(gap), inAnyOrder(phrases), inAnyOrder(regexes)] : [];
}

// Returns the names that fit the first reading of `text` that any name fits.
function namesLike(text, names) {
  const pattern = regexOf(text, names);
  const words = text.toLowerCase().match(/\p{L}+|\d+/gu) ?? [];
  const essential = words.filter((word) => !FILLERS.includes(word));
  const readings = /[*?{]/.test(text) ? [`^${pattern}$`] : [...readingsOf(words), ...readingsOf(essential)];
  for (const reading of [...readings, pattern]) {
    const found = names.filter(RegExp.prototype.test, new RegExp(reading, "i"));
    if (found.length) return found;
  }
  return [];
}

// The query is a name, or several patterns or lists of words with commas between them.
function matching(names, query) {
  const parts = names.includes(query) ? [query] : query.trim().split(/,\s*(?![-,\d]*\})/).filter(Boolean);
  const found = parts.flatMap((part) => [...namesLike(part, names), ...names.filter((name) => name === part)]);
  return new Set(parts.length ? found : names);
}
