// A sign-in link carries its token after the `#`, which a browser sends to no server or log.

import "./forms.js";

const form = document.getElementById("sign-in");

function useLink() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!token) return;
  history.replaceState(null, "", location.pathname + location.search);
  form.elements.token.value = token;
  form.requestSubmit();
}

useLink();
// Pasting the link while this page is open loads nothing anew.
addEventListener("hashchange", useLink);
