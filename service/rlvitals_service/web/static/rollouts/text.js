// Model output as plain text. Markup is never parsed, because strings only become text nodes.

// Control and format characters would be invisible, and the bidirectional ones reorder the text
// around them. Tabs, newlines and the two joiners, which scripts and emoji need, are left alone.
const HIDDEN = /(?![\t\n\u200c\u200d])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu;

const codePoint = (character) =>
  `⟨U+${character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}⟩`;

/** `text` with each hidden character spelt out, such as ⟨U+202E⟩. */
export const visible = (text) => `${text}`.replace(HIDDEN, codePoint);

/** One token in quotes, so that its white space can be seen. */
export const quoted = (piece) => `“${visible(piece).replaceAll("\n", "↵").replaceAll("\t", "⇥")}”`;
