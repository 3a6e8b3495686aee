package main

import (
	"context"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
)

// A fixed window turns off the pings by which gRPC estimates bandwidth, which small calls would otherwise each pay for.
const window = 1 << 20

func serveGRPC(listener net.Listener) error {
	server := grpc.NewServer(grpc.StaticStreamWindowSize(window), grpc.StaticConnWindowSize(window))
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	return server.Serve(listener)
}

// grpcClient makes unary health checks.
func grpcClient(connection net.Conn) func() {
	dial := dialOnce(connection)
	client := grpc_health_v1.NewHealthClient(must(grpc.NewClient("passthrough:///localhost",
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) { return dial() }),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithStaticStreamWindowSize(window),
		grpc.WithStaticConnWindowSize(window),
	)))
	return func() {
		reply := must(client.Check(context.Background(), &grpc_health_v1.HealthCheckRequest{}))
		if reply.Status != grpc_health_v1.HealthCheckResponse_SERVING {
			panic(reply.Status)
		}
	}
}
