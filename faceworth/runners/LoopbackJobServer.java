import java.io.IOException;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.util.List;
import java.util.concurrent.TimeUnit;
import org.apache.beam.model.pipeline.v1.Endpoints.ApiServiceDescriptor;
import org.apache.beam.runners.flink.FlinkJobInvoker;
import org.apache.beam.runners.flink.FlinkJobServerDriver;
import org.apache.beam.runners.jobsubmission.JobServerDriver;
import org.apache.beam.sdk.fn.server.ServerFactory;
import org.apache.beam.sdk.io.FileSystems;
import org.apache.beam.sdk.options.PipelineOptionsFactory;
// flink_job_server.py inserts the version of gRPC that Beam vendors.
import org.apache.beam.vendor.grpc.GRPC_VERSION.io.grpc.BindableService;
import org.apache.beam.vendor.grpc.GRPC_VERSION.io.grpc.Server;
import org.apache.beam.vendor.grpc.GRPC_VERSION.io.grpc.netty.NettyServerBuilder;

/** Beam's Flink job server on the loopback interface. Beam's own driver ignores its host option and listens on all. */
class LoopbackJobServer extends JobServerDriver {
  LoopbackJobServer(FlinkJobServerDriver.FlinkServerConfiguration configuration) {
    super(configuration, new LoopbackFactory(), new LoopbackFactory(), () -> FlinkJobInvoker.create(configuration));
  }

  public static void main(String[] arguments) {
    FileSystems.setDefaultPipelineOptions(PipelineOptionsFactory.create());
    new LoopbackJobServer(FlinkJobServerDriver.parseArgs(arguments)).run();
  }

  static class LoopbackFactory extends ServerFactory {
    @Override
    public Server allocateAddressAndCreate(List<BindableService> services, ApiServiceDescriptor.Builder descriptor)
        throws IOException {
      Server server = startServer(services, 0);
      descriptor.setUrl("localhost:" + server.getPort());
      return server;
    }

    @Override
    public Server create(List<BindableService> services, ApiServiceDescriptor descriptor) throws IOException {
      return startServer(services, Integer.parseInt(descriptor.getUrl().replaceAll(".*:", "")));
    }

    private static Server startServer(List<BindableService> services, int port) throws IOException {
      var builder =
          NettyServerBuilder.forAddress(new InetSocketAddress(InetAddress.getLoopbackAddress(), port))
              .maxInboundMessageSize(Integer.MAX_VALUE)
              .permitKeepAliveTime(20, TimeUnit.SECONDS);
      services.forEach(builder::addService);
      return builder.build().start();
    }
  }
}
