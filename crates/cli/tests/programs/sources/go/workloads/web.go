package main

import (
	"bytes"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"slices"
	"strconv"
	"sync"
)

const requestsPerConnection = 250

// web is net/http at both ends, each beside the disturbances. The server answers a request with its body reversed.
//
//   - `server PORT`
//   - `client PORT CONNECTIONS` prints `done` once every answer was right, and keeps its connections until its input ends.
//   - `child PORT` is what both start: it makes a few requests of its own, then copies its input to its output.
func web(arguments []string) {
	role, port := arguments[0], arguments[1]
	url := "http://" + loopback(port)
	switch role {
	case "server":
		webServer(port)
	case "client":
		webClient(url, port, must(strconv.Atoi(arguments[2])))
	case "child":
		connection := newConnection(0)
		for range 3 {
			connection.request(url)
		}
		copyInputToOutput()
	}
}

func webServer(port string) {
	// A child needs a server that listens, so the first request starts the disturbances.
	start := sync.OnceValue(func() *disturbances { return disturb(port) })
	http.HandleFunc("POST /", func(response http.ResponseWriter, request *http.Request) {
		start()
		body := must(io.ReadAll(request.Body))
		reverse(body)
		must(response.Write(body))
	})
	http.HandleFunc("GET /rounds", func(response http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(response, start().rounds())
	})
	http.HandleFunc("GET /stop", func(http.ResponseWriter, *http.Request) { start().stop() })
	check(http.ListenAndServe(loopback(port), nil))
}

func webClient(url, port string, count int) {
	const roundsUnderLoad = 3
	local := disturb(port)
	connections := make([]*connection, count)
	for index := range connections {
		connections[index] = newConnection(byte(index))
	}
	load := func(requests int) {
		var busy sync.WaitGroup
		for _, connection := range connections {
			busy.Go(func() {
				for range requests {
					connection.request(url)
				}
			})
		}
		busy.Wait()
	}
	rounds := func() [2]int { return [2]int{local.rounds(), must(strconv.Atoi(connections[0].get(url + "/rounds")))} }

	// However the machine schedules them, the disturbances at both ends meet connections that have long been busy.
	load(requestsPerConnection / 2)
	before := rounds()
	load(requestsPerConnection / 2)
	for now := rounds(); min(now[0]-before[0], now[1]-before[1]) < roundsUnderLoad; now = rounds() {
		load(10)
	}
	local.stop()
	connections[0].get(url + "/stop")
	fmt.Println("done")
	awaitEndOfInput()
}

// A connection is a client that keeps exactly one.
type connection struct {
	client http.Client
	random *rand.ChaCha8
}

func newConnection(seed byte) *connection {
	return &connection{http.Client{Transport: &http.Transport{MaxConnsPerHost: 1}}, rand.NewChaCha8([32]byte{seed})}
}

func (c *connection) request(url string) {
	sent := make([]byte, 1+c.random.Uint64()%6000)
	must(c.random.Read(sent))
	received := bodyOf(must(c.client.Post(url, "application/octet-stream", bytes.NewReader(sent))))
	slices.Reverse(received)
	if !bytes.Equal(received, sent) {
		panic(fmt.Sprintf("a wrong answer of %d bytes to a request of %d", len(received), len(sent)))
	}
}

func (c *connection) get(url string) string {
	return string(bodyOf(must(c.client.Get(url))))
}

func bodyOf(response *http.Response) []byte {
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		panic(response.Status)
	}
	return must(io.ReadAll(response.Body))
}
