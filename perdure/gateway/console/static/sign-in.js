// A sign-in link carries its token after the `#`, which a browser sends to no server or log.

import "./forms.js";

const form = document.getElementById("sign-in");
const token = new URLSearchParams(location.hash.slice(1)).get("token");

if (token) {
  history.replaceState(null, "", location.pathname + location.search);
  form.elements.token.value = token;
  form.requestSubmit();
}
