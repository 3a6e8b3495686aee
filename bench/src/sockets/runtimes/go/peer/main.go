// The servers and the load for the Go rows of `cargo xtask bench sockets`.
//
//	peer serve PROTOCOL ADDRESS
//	peer load PROTOCOL ADDRESS CONNECTIONS DURATION
//
// ADDRESS is a port on 127.0.0.1, or the path of a Unix socket.
package main

import (
	"fmt"
	"net"
	"os"
	"strconv"
	"time"
)

// A protocol is what is said on a connection. Those whose server is an outside program have no serve.
type protocol struct {
	serve func(net.Listener) error
	// client takes a new connection, and returns what makes one request on it and checks the reply.
	client func(net.Conn) func()
}

var protocols = map[string]protocol{
	"echo":  {serveEcho, echoClient},
	"redis": {nil, redisClient},
	"nats":  {nil, natsClient},
	"http":  {serveHTTP, httpClient},
	"grpc":  {serveGRPC, grpcClient},
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func main() {
	chosen, network, address := protocols[os.Args[2]], "unix", os.Args[3]
	if _, err := strconv.Atoi(address); err == nil {
		network, address = "tcp", "127.0.0.1:"+address
	}
	if os.Args[1] == "serve" {
		listener := must(net.Listen(network, address))
		fmt.Println("listening")
		panic(chosen.serve(listener))
	}
	requests := make([]func(), must(strconv.Atoi(os.Args[4])))
	for index := range requests {
		requests[index] = chosen.client(must(net.Dial(network, address)))
	}
	load(requests, must(time.ParseDuration(os.Args[5])))
}
