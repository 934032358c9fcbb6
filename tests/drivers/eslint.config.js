module.exports = [
  {
    languageOptions: { sourceType: "commonjs", globals: { Buffer: "readonly", console: "readonly", process: "readonly" } },
    rules: { eqeqeq: "error", "no-undef": "error", "no-unreachable": "error", "no-unused-vars": "error", "prefer-const": "error" },
  },
];
