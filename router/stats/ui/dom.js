// Builds and updates elements. Strings only ever become text nodes, so no client's name can become markup.
"use strict";

const $ = (selector) => document.querySelector(selector);

// el("p.note", { title: "…" }, "text", child). The attributes are optional, and false or null children are left out.
function el(tagAndClasses, ...children) {
  const [tag, ...classes] = tagAndClasses.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat().filter(Boolean));
  return element;
}

// Changes only what differs, so that a refresh keeps the scroll position, the focus and any selected text.
function fill(parent, ...children) {
  patchChildren(parent, el("div", ...children));
}

function patchChildren(parent, model) {
  const wanted = [...model.childNodes];
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
  wanted.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (!old.isEqualNode(node)) patch(old, node);
  });
}

function patch(old, node) {
  if (old.nodeName !== node.nodeName || node instanceof Text) return old.replaceWith(node);
  for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of node.attributes) old.setAttribute(name, value);
  patchChildren(old, node);
}
