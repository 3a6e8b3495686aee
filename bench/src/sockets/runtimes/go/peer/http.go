package main

import (
	"bytes"
	"context"
	"net"
	"net/http"
)

var page = []byte(payload)

func serveHTTP(listener net.Listener) error {
	return http.Serve(listener, http.HandlerFunc(func(response http.ResponseWriter, _ *http.Request) {
		response.Write(page)
	}))
}

// dialOnce gives a library the connection that is being measured, and fails the run if it wants another.
func dialOnce(connection net.Conn) func() (net.Conn, error) {
	return func() (taken net.Conn, _ error) {
		if taken, connection = connection, nil; taken == nil {
			panic("a connection was lost")
		}
		return taken, nil
	}
}

func httpClient(connection net.Conn) func() {
	dial := dialOnce(connection)
	client := http.Client{Transport: &http.Transport{
		DialContext:        func(context.Context, string, string) (net.Conn, error) { return dial() },
		DisableCompression: true,
		MaxConnsPerHost:    1,
	}}
	request := must(http.NewRequest("GET", "http://localhost/", nil))
	var body bytes.Buffer
	return func() {
		response := must(client.Do(request))
		body.Reset()
		must(body.ReadFrom(response.Body))
		response.Body.Close()
		expect(body.Bytes(), page)
	}
}
