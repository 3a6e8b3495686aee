package main

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"net"
	"strings"
)

var payload = strings.Repeat("x", 64)

func expect(actual, expected []byte) {
	if !bytes.Equal(actual, expected) {
		panic(fmt.Sprintf("the reply is %q, not %q", actual, expected))
	}
}

// exchange is a request whose reply is always the same.
func exchange(writer io.Writer, reader io.Reader, request, reply string) func() {
	sent, expected, received := []byte(request), []byte(reply), make([]byte, len(reply))
	return func() {
		must(writer.Write(sent))
		must(io.ReadFull(reader, received))
		expect(received, expected)
	}
}

func serveEcho(listener net.Listener) error {
	for {
		connection, err := listener.Accept()
		if err != nil {
			return err
		}
		go func() {
			defer connection.Close()
			// The wrappers hide the methods by which io.Copy would use splice, which is slower for small messages.
			io.Copy(struct{ io.Writer }{connection}, struct{ io.Reader }{connection})
		}()
	}
}

func echoClient(connection net.Conn) func() {
	return exchange(connection, connection, payload, payload)
}

// redisClient gets the key that the harness has stored.
func redisClient(connection net.Conn) func() {
	return exchange(connection, connection, "*2\r\n$3\r\nGET\r\n$16\r\nkey:__rand_int__\r\n", "$3\r\nxxx\r\n")
}

var natsSubjects int

// natsClient publishes to a subject that only this connection subscribes to, and waits for the message.
func natsClient(connection net.Conn) func() {
	natsSubjects++
	must(bufio.NewReader(connection).ReadString('\n')) // INFO
	greeting := fmt.Sprintf("CONNECT {\"verbose\":false}\r\nSUB s%d 1\r\nPING\r\n", natsSubjects)
	replies := bufio.NewReader(connection)
	exchange(connection, replies, greeting, "PONG\r\n")()
	message := fmt.Sprintf("%d\r\n%s\r\n", len(payload), payload)
	publish, delivery := fmt.Sprintf("PUB s%d %s", natsSubjects, message), fmt.Sprintf("MSG s%d 1 %s", natsSubjects, message)
	return exchange(connection, &natsReplies{replies, connection}, publish, delivery)
}

// natsReplies answers and drops the PING that the server may send between two messages.
type natsReplies struct {
	stream *bufio.Reader
	server io.Writer
}

func (r *natsReplies) Read(buffer []byte) (int, error) {
	// No message has a P.
	for must(r.stream.Peek(1))[0] == 'P' {
		must(r.stream.ReadString('\n'))
		must(io.WriteString(r.server, "PONG\r\n"))
	}
	return r.stream.Read(buffer)
}
