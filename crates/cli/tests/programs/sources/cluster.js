// An echo server with two workers, on the port that is its argument. By default the primary accepts each connection
// and passes it to a worker. It prints `listening`, and then the pid of each worker that gets a connection.
'use strict';

const cluster = require('node:cluster');
const net = require('node:net');

const WORKERS = 2;

if (cluster.isPrimary) {
  let listening = 0;
  cluster.on('listening', () => {
    if (++listening === WORKERS) console.log('listening');
  });
  for (let count = 0; count < WORKERS; count++) cluster.fork();
} else {
  const server = net.createServer({ noDelay: true }, (socket) => {
    console.log(String(process.pid));
    socket.pipe(socket);
  });
  server.listen(Number(process.argv[2]), '127.0.0.1');
}
