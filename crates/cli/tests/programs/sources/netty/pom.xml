<!-- The jars that NettyEcho.java needs, for .ci/test-programs to fetch. -->
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>tollfree</groupId>
  <artifactId>netty-echo</artifactId>
  <version>0</version>
  <packaging>pom</packaging>
  <dependencies>
    <dependency>
      <groupId>io.netty</groupId>
      <artifactId>netty-transport-native-epoll</artifactId>
      <version>4.2.21.Final</version>
      <classifier>linux-x86_64</classifier>
    </dependency>
  </dependencies>
</project>
