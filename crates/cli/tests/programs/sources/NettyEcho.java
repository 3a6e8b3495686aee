import io.netty.bootstrap.Bootstrap;
import io.netty.bootstrap.ServerBootstrap;
import io.netty.buffer.ByteBuf;
import io.netty.buffer.ByteBufUtil;
import io.netty.buffer.Unpooled;
import io.netty.channel.Channel;
import io.netty.channel.ChannelHandler;
import io.netty.channel.ChannelHandlerContext;
import io.netty.channel.ChannelInboundHandlerAdapter;
import io.netty.channel.EventLoopGroup;
import io.netty.channel.MultiThreadIoEventLoopGroup;
import io.netty.channel.SimpleChannelInboundHandler;
import io.netty.channel.epoll.EpollIoHandler;
import io.netty.channel.epoll.EpollServerSocketChannel;
import io.netty.channel.epoll.EpollSocketChannel;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.InterruptedIOException;
import java.net.InetSocketAddress;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;

/** The echo program on Netty's native epoll transport, which makes its calls from a library of its own. */
class NettyEcho extends Echo {
    private final EventLoopGroup loops = new MultiThreadIoEventLoopGroup(EpollIoHandler.newFactory());
    private final BlockingQueue<byte[]> received = new LinkedBlockingQueue<>();
    private Channel channel;

    public static void main(String[] args) throws IOException {
        new NettyEcho().run(args);
        // The event loops' threads would keep the process.
        System.exit(0);
    }

    @ChannelHandler.Sharable
    private static class Reflector extends ChannelInboundHandlerAdapter {
        @Override
        public void channelRead(ChannelHandlerContext context, Object bytes) {
            context.writeAndFlush(bytes);
        }
    }

    private class Collector extends SimpleChannelInboundHandler<ByteBuf> {
        @Override
        protected void channelRead0(ChannelHandlerContext context, ByteBuf bytes) {
            received.add(ByteBufUtil.getBytes(bytes));
        }
    }

    @Override
    void serve(InetSocketAddress address) {
        var server = new ServerBootstrap().group(loops).channel(EpollServerSocketChannel.class);
        var listener = server.childHandler(new Reflector()).bind(address).syncUninterruptibly().channel();
        listener.closeFuture().syncUninterruptibly();
    }

    @Override
    void connect(InetSocketAddress address) {
        var client = new Bootstrap().group(loops).channel(EpollSocketChannel.class).handler(new Collector());
        channel = client.connect(address).syncUninterruptibly().channel();
    }

    @Override
    byte[] exchange(byte[] piece) throws IOException {
        channel.writeAndFlush(Unpooled.wrappedBuffer(piece));
        var reply = new ByteArrayOutputStream();
        try {
            while (reply.size() < piece.length) {
                reply.write(received.take());
            }
        } catch (InterruptedException interruption) {
            throw new InterruptedIOException();
        }
        return reply.toByteArray();
    }
}
