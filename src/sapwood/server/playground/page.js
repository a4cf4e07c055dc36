// What the other scripts share. Text reaches the page only as text nodes, never as markup.
"use strict";

const byId = (id) => document.getElementById(id);

function add(parent, tag, className = "", text = "") {
  const child = document.createElementNS(parent.namespaceURI, tag);
  child.setAttribute("class", className);
  child.textContent = text;
  return parent.appendChild(child);
}

function figure(value) {
  return value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 });
}
