// Answers with 64 bytes, or at /status with the number of requests so far. Its argument is the port.
"use strict";
const page = "x".repeat(64);
let served = 0;

require("http")
  .createServer((request, response) => {
    served += 1;
    response.end(request.url === "/status" ? String(served) : page);
  })
  .listen(Number(process.argv[1]), "127.0.0.1", () => console.log("listening"));
