// Sends each frame back. The primary passes each connection to one of two workers. A SIGHUP replaces the second
// worker, and the first stays, so that its leaks add up.
const cluster = require("node:cluster");
const net = require("node:net");

if (cluster.isPrimary) {
    cluster.fork();
    let second = cluster.fork();
    let listening = 0;
    cluster.on("listening", () => ++listening === 2 && console.log("listening"));
    cluster.on("exit", (worker) => worker.exitedAfterDisconnect || process.exit(1));
    process.on("SIGHUP", () => {
        const old = second;
        second = cluster.fork().once("listening", () => old.disconnect());
    });
} else {
    const serve = (socket) => {
        let unread = Buffer.alloc(0);
        socket.on("error", () => {});
        socket.on("data", (bytes) => {
            unread = Buffer.concat([unread, bytes]);
            while (unread.length >= 4 && unread.length >= 4 + unread.readUInt32BE()) {
                const length = 4 + unread.readUInt32BE();
                socket.write(unread.subarray(0, length));
                unread = unread.subarray(length);
            }
        });
        socket.write("+");
    };
    net.createServer({ noDelay: true }, serve).listen(Number(process.argv[2]), "0.0.0.0");
}
