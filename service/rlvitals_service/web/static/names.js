// Long names that are shown together, such as those of a sweep's runs, mostly repeat each other.

import { h } from "./dom.js";

const LONG_NAME = 24;

/** Each word keeps the separator after it. A hyphen before a digit is none, as in `lr1e-6`. */
const wordsOf = (name) => name.split(/(?<=[_/\s])|(?<=-)(?=\D)/u);

/** The words of `name`, and whether all of `names` have each as far from the start or the end. */
function compared(name, names) {
  const [words, others] = [wordsOf(name), names.map(wordsOf)];
  const allHave = (word, place) => others.every((other) => other.at(place) === word);
  return words.map((word, index) => ({
    word,
    isShared: allHave(word, index) || allHave(word, index - words.length),
  }));
}

function withoutSharedWords(name, names) {
  const words = compared(name, names);
  if (words.every(({ isShared }) => isShared)) return name;
  const shown = ({ word, isShared }, index) => {
    if (isShared) return words[index - 1]?.isShared ? "" : "…";
    return words[index + 1]?.isShared ? word.replace(/(?<=.)[-_/\s]$/u, "") : word;
  };
  return words.map(shown).join("");
}

const areLong = (names) => new Set(names).size > 1 && names.some((name) => name.length > LONG_NAME);

/** If they are long, the names with "…" for the words that all share. Different ones stay so. */
export function shortened(names) {
  if (!areLong(names)) return names;
  const short = names.map((name) => withoutSharedWords(name, names));
  return new Set(short).size === new Set(names).size ? short : names;
}

/** The whole of `name`, in which the parts that `shortened` keeps stand out. */
export function withSharedWordsMuted(name, names) {
  if (!areLong(names)) return name;
  return compared(name, names).map(({ word, isShared }) => (isShared ? h("span.shared", word) : word));
}
