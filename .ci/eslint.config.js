const readonly = (names) => Object.fromEntries(names.split(" ").map((name) => [name, "readonly"]));

module.exports = [
  { rules: { eqeqeq: "error", "no-undef": "error", "no-unreachable": "error", "no-unused-vars": "error", "prefer-const": "error" } },
  { files: ["tests/**/*.js"], languageOptions: { sourceType: "commonjs", globals: readonly("Buffer console process") } },
  {
    files: ["src/**/*.js"],
    languageOptions: { globals: readonly("AbortSignal Option document fetch history location performance sessionStorage setTimeout") },
  },
];
