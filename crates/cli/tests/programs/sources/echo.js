// The echo program on Node's streams. Its command line is described in ../echo.rs.
"use strict";
const fs = require("fs");
const net = require("net");

const [role, port, source, target] = process.argv.slice(2);
const address = { host: "127.0.0.1", port: Number(port) };

function client() {
  const data = fs.readFileSync(source);
  const echoes = [];
  let sent = 0;
  let received = 0;

  function advance() {
    if (sent < data.length) {
      const piece = data.subarray(sent, sent + 1 + (sent % 4099));
      sent += piece.length;
      socket.write(piece);
    } else {
      fs.writeFileSync(target, Buffer.concat(echoes));
      console.log("done");
      process.stdin.on("end", () => socket.end()).resume();
    }
  }

  const socket = net.connect(address, advance).on("data", (piece) => {
    echoes.push(piece);
    received += piece.length;
    if (received >= sent) advance();
  });
}

if (role === "server") {
  net.createServer((socket) => socket.pipe(socket)).listen(address);
} else {
  client();
}
